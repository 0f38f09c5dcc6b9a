"""Time to the first token of a vLLM replica that compiles with Inductor."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm import SamplingParams

from benchmarks.rows import Row, at_least
from tests.engines.vllm.compiling import Compiling, host
from tests.engines.vllm.ranks import Replica
from tests.support.processes import RegistryProcess, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A cold compile takes many minutes on a slow host.
_LONGEST_START = 3600


class Timed(Compiling):
    """From the engine's construction on. Python and vLLM are imported by then."""

    def __init__(self, model, **options):
        tempfile.tempdir = None  # A new host has no precompiled headers either.
        started = time.monotonic()
        super().__init__(model, **options)
        sampling = SamplingParams(temperature=0, max_tokens=1)
        self.token = self.llm.generate(["The capital of France is"], sampling, use_tqdm=False)[0].outputs[0].token_ids
        self.seconds = time.monotonic() - started

    def result(self):
        return self.seconds, self.token


def run():
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        registry = RegistryProcess()
        stack.callback(registry.kill)

        def start(name, caches, **options):
            os.makedirs(place := Path(folder, name), exist_ok=True)
            settings = {"MX_SERVER_ADDRESS": registry.address, "MX_ARTIFACT_TRANSFER": caches, "TMPDIR": str(place)}
            quiet = {"VLLM_LOGGING_LEVEL": "ERROR"}
            replica = Replica(Timed, model, env=host(place, **settings, **quiet), **options)
            stack.callback(replica.kill)
            return replica, *replica.ranks[0].begin("result").finish(_LONGEST_START)

        start("first", "0", enforce_eager=True, load_format="auto")[0].kill()  # Fills the page cache for all alike.
        source, storage, token = start("source", "1")
        wait_until(lambda: any("caches shared" in line for line in source.log()[0]), _LONGEST_START)
        times = {}
        for name, caches, options in [("weights", "0", {}), ("both", "1", {}), ("eager", "0", {"enforce_eager": True})]:
            replica, times[name], answer = start(name, caches, **options)
            if "origin=peer" not in replica.load_lines()[0][0] or answer != token:
                raise RuntimeError(f"{name}: {replica.log()}")
            replica.kill()

    weights, both, eager = times.values()
    for how, seconds in [
        ("from storage", storage),
        ("with peer weights", weights),
        ("with peer weights and caches", both),
    ]:
        yield Row(f"Seconds to the first token {how}", seconds, "none", True, "")
    removed = 100 * (weights - both) / (weights - eager)
    yield at_least("Compile time that the caches remove, %", removed, 80, f"{eager:.1f} s with no compiling at all")
