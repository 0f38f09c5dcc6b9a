"""vLLM ranks that compile with Inductor, each with the cache folders of a host of its own."""

import os

import torch
from torch._dynamo.utils import counters
from torch._inductor import cpp_builder
from vllm.compilation.counter import compilation_counter

from tests.engines.vllm.ranks import Rank


def host(folder, **settings):
    """TMPDIR is left alone, so that all have the precompiled headers. They only make a compile quicker."""
    folders = {"VLLM_CACHE_ROOT": "vllm", "TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_HOME": "home"}
    return {"MX_ARTIFACT_TRANSFER": "1", **{name: str(folder / part) for name, part in folders.items()}, **settings}


class Compiling(Rank):
    def __init__(self, model, **options):
        del os.environ["TORCH_COMPILE_DISABLE"]
        torch._dynamo.config.disable = False  # It has been read before the fork.
        self._builds, build = [], cpp_builder.run_compile_cmd

        def count_and_build(command, *args, **kwargs):
            if " -E " not in command:  # Inductor runs the preprocessor to name its headers, even for a cached kernel.
                self._builds.append(command)
            return build(command, *args, **kwargs)

        cpp_builder.run_compile_cmd = count_and_build
        super().__init__(model, **{"enforce_eager": False, **options})

    def account(self):
        return {
            "compiled": compilation_counter.num_aot_compiles,
            "loaded": compilation_counter.num_aot_artifacts_loaded,
            "graph misses": counters["inductor"]["fxgraph_cache_miss"],
            "compiler runs": self._builds,
        }
