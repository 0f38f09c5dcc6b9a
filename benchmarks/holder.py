"""A load from a holder on the same host, against vLLM's own loaders, and the holder's own memory."""

import contextlib
import mmap
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.model_executor.layers import utils
from vllm.model_executor.model_loader import ModelExpressModelLoader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

import modelexpress as mx
from benchmarks.rows import Row, at_least, at_most
from tests.engines.vllm.ranks import Rank, Replica
from tests.support.processes import MODELEXPRESS, HolderProcess, RegistryProcess, wait_until
from tests.support.workers import random_weights

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_ROUNDS = 3
_WARM_BYTES = 8 << 30
_MEGABYTES = 400, 4000


class Timed(Rank):
    """Times the loader's whole call, and apart from that the CPU backend's packing, which follows any load."""

    def __init__(self, model, files, **options):
        self._seconds = {"whole": 0, "packing": 0}
        owner = ModelExpressModelLoader if options["load_format"] == "modelexpress" else BaseModelLoader
        self._time(owner, "load_model", "whole", files)
        self._time(utils, "dispatch_cpu_unquantized_gemm", "packing", [])
        super().__init__(model, kv_cache_memory_bytes=128 << 20, **options)

    def _time(self, owner, name, part, files):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            if files:
                _warm(files)
            started = time.monotonic()
            result = function(*args, **kwargs)
            self._seconds[part] += time.monotonic() - started
            return result

        setattr(owner, name, timed)

    def seconds(self):
        return self._seconds["whole"] - self._seconds["packing"], self._seconds["whole"]


def _warm(files):
    """A virtual machine may have given back its free memory and page cache, and then takes seconds for each GB."""
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
    with mmap.mmap(-1, _WARM_BYTES, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes(_WARM_BYTES // 4096)
        subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)


def run():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback((registry := RegistryProcess()).kill)
        env = {"MX_SERVER_ADDRESS": registry.address, "VLLM_LOGGING_LEVEL": "ERROR"}
        yield from _speed(Path(folder), env, stack)
        small, large = (_peak_memory(Path(folder), env, megabytes) for megabytes in _MEGABYTES)
        beside = f"{small:.0f} MB for {_MEGABYTES[0]} MB, and {large:.0f} MB for {_MEGABYTES[1]} MB"
        yield at_most("A holder's peak memory at 10 times the bytes, as a ratio", large / small, 1.1, beside)


def _speed(folder, env, stack):
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])

    def load(load_format, until=lambda: True):
        # These are read just before the clock starts, so that they are in the page cache.
        files = folder.glob("**/pieces") if load_format == "modelexpress" else Path(model).glob("*.safetensors")
        replica = Replica(Timed, model, env=env, files=list(files), load_format=load_format)
        try:
            seconds, lines = replica.ranks[0].begin("seconds").finish(600), replica.load_lines()[0]
            wait_until(until, 600)
            return seconds, "".join(lines)
        finally:
            replica.kill()

    stack.callback((holder := HolderProcess(folder / "model", MODEL, env=env)).kill)
    load("modelexpress", until=lambda: holder.log.count("pulled in") == 2)
    times = {name: [] for name in ("auto", "runai_streamer", "modelexpress")}
    for _ in range(_ROUNDS):
        for name, found in times.items():
            seconds, line = load(name)
            found.append(seconds)
        if "transport=file" not in line:
            raise RuntimeError(line)
    for index, measure in enumerate(
        ["Times faster from a local holder than from the page cache", "The same with packing"]
    ):
        default, streamer, ours = (statistics.median(pair[index] for pair in found) for found in times.values())
        beside = f"{ours:.2f} s; the default loader {default:.2f} s, the Run:ai streamer {streamer:.2f} s"
        ratio = min(default, streamer) / ours
        yield Row(measure, ratio, "none", True, beside) if index else at_least(measure, ratio, 2, beside)


def _peak_memory(folder, env, megabytes):
    """While it pulls, reads all back, and serves over TCP."""
    settings = mx.Settings(server_address=env["MX_SERVER_ADDRESS"], transport="tcp")
    identity, weights = mx.SourceIdentity(model_name=str(megabytes), revision="r"), random_weights(1, megabytes)
    holder = HolderProcess(folder / str(megabytes), megabytes, env=env, command=MODELEXPRESS)
    try:
        with mx.Peer(settings) as source:
            source.share(identity, 0, weights)
            wait_until(lambda: "pulled in" in holder.log, 600)
        with mx.Peer(settings) as target:
            target.load(identity, 0, weights)
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{holder.process.pid}/status").read_text())[1]) / 1000
    finally:
        holder.kill()
