"""How long a refit pauses a real vLLM rank, and what a thousand of them leave behind."""

import contextlib
import ctypes
import os
import statistics
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

import modelexpress as mx
from benchmarks.refit_memory import held_after_trim
from benchmarks.rows import Row, at_most
from modelexpress.engines.vllm.refit.cpu_reload import repacking
from tests.engines.vllm.checkpoints import make
from tests.engines.vllm.ranks import Rank, Replica
from tests.engines.vllm.training import REFIT, prefetch, publish, refit, update
from tests.refit.parties import TrainerRank, Trainers
from tests.support.processes import RegistryProcess, Remote

# Each expert's tensors have 2 MB. Those of DeepSeek-V3 have 14 MB.
SIZES = {"hidden_size": 1024, "moe_intermediate_size": 1024, "num_hidden_layers": 6}
_ROUNDS, _VERSIONS = 21, 1000


def keep_freed_pages():
    """As a GPU's allocator does. Otherwise page faults triple the time of either side, at random."""
    trim_threshold, most_mappings = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(most_mappings, 0)


def pause_of_update(rank, version):
    started = time.perf_counter()
    update(rank, version)
    return time.perf_counter() - started


def pause_of_reload(rank, folder):
    """On a CPU, vLLM's reload leaves the experts unpacked and so gives wrong answers. It gets the same repair."""
    if not hasattr(rank, "tensors"):
        rank.tensors = [(name, tensor.clone()) for name, tensor in load_file(folder / "model.safetensors").items()]
    started = time.perf_counter()
    with repacking(rank.worker.get_model()):
        rank.worker.reload_weights(weights_iterator=iter(rank.tensors))
    return time.perf_counter() - started


def usage(rank):
    return held_after_trim(rank), len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def run():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback((registry := RegistryProcess()).kill)
        env = {"MX_SERVER_ADDRESS": registry.address, "VLLM_LOGGING_LEVEL": "ERROR", "MX_LOG_LEVEL": "WARNING"}

        def start(model, **options):
            stack.callback((replica := Replica(Rank, model, env=env, **options)).kill)
            return replica

        @contextlib.contextmanager
        def trainers(count):
            settings = mx.Settings(server_address=registry.address)
            with contextlib.ExitStack() as ranks:
                yield Trainers(ranks.enter_context(mx.Trainer("run", n, count, settings)) for n in range(count))

        yield from _pauses(Path(folder), start, trainers)
        yield from _many_versions(Path(folder), start, registry.address)


def _pauses(folder, start, trainers):
    models = [make("moe", folder / str(seed) / "moe", seed, **SIZES) for seed in (1, 2)]
    sharing, alone, theirs = replicas = [
        start(models[0], before=keep_freed_pages, **options)
        for options in (REFIT, {**REFIT, "load_format": "auto"}, {"load_format": "auto"})
    ]
    for ours, count, measure in [
        (sharing, 1, "Refit: pause against vLLM's own reload"),
        (alone, 1, "The same for a rank that does not share"),
        (sharing, 2, "The same if every tensor comes in two halves"),
    ]:
        times = []
        with trainers(count) as group:
            for version in range(_ROUNDS + 1):
                publish(group, version, models[version % 2])
                ours.run(prefetch, version)
                group[0].wait()
                times.append((*ours.run(pause_of_update, version), *theirs.run(pause_of_reload, models[1])))
        refitted, reloaded = map(statistics.median, zip(*times[1:], strict=True))
        # The host's speed drifts, so each refit is compared with the reload that follows it.
        ratio = statistics.median(refit_seconds / reload_seconds for refit_seconds, reload_seconds in times[1:])
        if ours.answers() != theirs.answers():
            raise RuntimeError("the refit and the reload give other answers")
        yield at_most(measure, ratio, 1.05, f"{refitted:.3f} s and {reloaded:.3f} s")
    for replica in replicas:
        replica.kill()


def publish_folder(party, version, folder):
    """Each file is read once, since safetensors keeps some memory at every read."""
    if folder not in (weights := vars(party).setdefault("weights", {})):
        weights[folder] = load_file(folder / "model.safetensors")
    party.trainer.publish(version, weights[folder], base=version - 1)


def _many_versions(folder, start, registry):
    models = [make("dense", folder / f"small-{seed}" / "dense", seed) for seed in (1, 2)]
    replica, seen = start(models[0], **REFIT), []
    first = replica.answers()
    with contextlib.ExitStack() as stack:
        stack.callback((trainer := Remote(TrainerRank, 0, 1, server_address=registry)).kill)
        for version in range(1, _VERSIONS + 1):
            trainer.run(publish_folder, version, models[version % 2])
            refit(replica, version)
            if version in (_VERSIONS // 10, _VERSIONS):
                time.sleep(1)  # For the threads of the last pull to end.
                seen.append({"a vLLM rank": replica.run(usage)[0], "the trainer": trainer.run(usage)})
    if replica.answers() != first:
        raise RuntimeError("the last version does not answer like the checkpoint")
    for side, before in seen[0].items():
        grown, threads, descriptors = (b - a for a, b in zip(before, seen[1][side], strict=True))
        beside = f"{threads:+} threads of {before[1]}, {descriptors:+} descriptors of {before[2]}"
        is_flat = grown <= 10e6 and threads <= 4 and descriptors <= 4
        yield Row(f"From version 100 to 1,000, MB that {side} grows", grown / 1e6, "at most 10", is_flat, beside)
