"""The host memory that updates add to a real vLLM rank."""

import contextlib
import ctypes
import gc
import tempfile
from pathlib import Path

from safetensors.torch import load_file

import modelexpress as mx
from benchmarks.peak import PeakMemory, anonymous_bytes
from benchmarks.rows import at_most
from tests.engines.vllm.checkpoints import make
from tests.engines.vllm.ranks import Rank, Replica
from tests.engines.vllm.training import REFIT, refit
from tests.support.processes import RegistryProcess

SIZES = {"hidden_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 24}
VERSIONS = 100


def held(rank):
    gc.collect()
    return anonymous_bytes()


def held_after_trim(rank):
    ctypes.CDLL(None).malloc_trim(0)
    return held(rank)


def watch(rank):
    rank.peak = PeakMemory()


def peak(rank):
    return rank.peak.stop()


def run():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        models = [make("moe", Path(folder, str(seed), "moe"), seed, **SIZES) for seed in (1, 2)]
        weights = [load_file(model / "model.safetensors") for model in models]
        shard = sum(tensor.nbytes for tensor in weights[0].values())
        registry = RegistryProcess()
        stack.callback(registry.kill)
        replica = Replica(
            Rank,
            models[0],
            env={"MX_SERVER_ADDRESS": registry.address, "VLLM_LOGGING_LEVEL": "ERROR", "MX_LOG_LEVEL": "WARNING"},
            **REFIT,
        )
        stack.callback(replica.kill)
        first = replica.answers()
        trainer = stack.enter_context(mx.Trainer("run", settings=mx.Settings(server_address=registry.address)))

        (before,), after = replica.run(held_after_trim), []
        replica.run(watch)
        for version in range(1, VERSIONS + 1):
            trainer.publish(version, weights[version % 2])
            refit(replica, version)
            if version % 10 == 0:
                untrimmed = replica.run(held)[0] - before
                after += replica.run(held_after_trim)
        (highest,) = replica.run(peak)
        if replica.answers() != first:
            raise RuntimeError("the last version does not answer like the checkpoint")

    beside = f"shard {shard / 1e6:.0f} MB; {untrimmed / shard:.2f} before malloc_trim; peak {highest / shard:.2f}"
    yield at_most("Refit: extra host memory on a vLLM rank, in shards", (after[-1] - before) / shard, 1.1, beside)
    yield at_most("The same, its growth from version 10 to 100", (after[-1] - after[0]) / shard, 0.05)
