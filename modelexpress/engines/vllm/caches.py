"""What vLLM's compile caches depend on, and which of them a rank uses."""

import functools
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import vllm
from vllm import envs

from modelexpress.engines.caches import Description, caches
from modelexpress.engines.lifecycle import Arguments, install
from modelexpress.engines.vllm.hooks import install_hooks
from modelexpress.identity.source import Framework, SourceIdentity, exact, short_digest


def describe(config: Any, model_name: str) -> Description:
    """Before the model is built. Equal configs are edited alike, so they still lead to equal keys in vLLM."""
    from vllm.compilation import backends, caching, decorators

    install_hooks(config)
    install(backends.CompilerManager, {"initialize_cache": (_note_graph_folder, None)})
    if not isinstance(decorators._try_load_aot_compiled_fn, functools.partial):
        decorators._try_load_aot_compiled_fn = functools.partial(_load_aot, decorators._try_load_aot_compiled_fn)
    parallel, model_config = config.parallel_config, config.model_config
    model = SourceIdentity(
        model_name=model_name,
        backend_framework=Framework.VLLM.value,
        backend_framework_version=vllm.__version__,
        tensor_parallel_size=parallel.tensor_parallel_size,
        dtype=str(model_config.dtype).removeprefix("torch."),
        quantization=model_config.quantization or "",
    )
    environment, settings, *inductor = caching.aot_compile_hash_factors(config)
    key = {
        "vllm environment": environment[:16],
        "vllm config": settings[:16],
        "inductor": short_digest(str(inductor)),
        "model path": exact(model_config.model),  # It is in the config's hash too, and the likeliest to differ.
        "vllm path": exact(os.path.dirname(vllm.__file__)),
    }
    slot = f"{parallel.rank}_{parallel.data_parallel_index}"
    return Description(model, key, Path(envs.VLLM_CACHE_ROOT), slot, torch.device(config.device_config.device))


def _note_graph_folder(arguments: Arguments) -> None:
    """It is <key>/rank_R_D/<prefix>."""
    caches.used.add(str(Path(os.path.abspath(arguments["cache_dir"])).parents[1]))


def _load_aot(load: Any, model: Any, aot_compilation_path: str) -> Any:
    """The path is <key>/rank_R_D/model."""
    caches.used.add(str(Path(os.path.abspath(aot_compilation_path)).parents[1]))
    read = torch.compiler.load_compiled_function

    def read_and_complete(*args: Any, **kwargs: Any) -> Any:
        # vLLM calls this on what it has read. Plain Inductor's, as on a CPU, lacks it, and would be compiled again.
        loaded: Any = read(*args, **kwargs)
        if not hasattr(compiled := loaded._artifacts.compiled_fn, "finalize_loading"):
            compiled.finalize_loading = lambda config: None
        return loaded

    with mock.patch.object(torch.compiler, "load_compiled_function", read_and_complete):
        return load(model, aot_compilation_path)
