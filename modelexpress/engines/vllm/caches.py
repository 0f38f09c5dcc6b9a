"""What vLLM's compile caches depend on, and which of them a rank uses."""

import contextlib
import functools
import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm import envs

from modelexpress.caches.kinds import kind_named
from modelexpress.engines.caches import Description
from modelexpress.engines.patching import Arguments, install, replaced
from modelexpress.engines.process import process
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.hooks import install_hooks
from modelexpress.engines.vllm.identity.fields import VLLM
from modelexpress.identity.source import exact, short_digest

log = logging.getLogger(__name__)


def describe(config: Any, model_name: str) -> Description:
    """Runs before the model is built. Building edits equal configs alike, so they still give equal keys in vLLM."""
    VLLM.require_known_release()  # Caches are code, and we follow how each release keys and stores them.
    from vllm.compilation import backends, caching, decorators

    install_hooks(config)
    install(backends.CompilerManager, {"initialize_cache": (_note_graph_folder, None)})
    if not isinstance(load := private.LOAD_COMPILED_GRAPH.of(decorators), functools.partial):
        setattr(decorators, private.LOAD_COMPILED_GRAPH.name, functools.partial(_load_aot, load))
    _pin_triton_folder()
    parallel, model_config = config.parallel_config, config.model_config
    sizes = parallel.tensor_parallel_size, 1, 1
    model = VLLM.identity(
        model_name, sizes=sizes, dtype=model_config.dtype, quantization=model_config.quantization, settings={}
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
    device, compiles = torch.device(config.device_config.device), bool(config.compilation_config.mode)
    return Description(model, key, Path(envs.VLLM_CACHE_ROOT), slot, device, compiles)


def _pin_triton_folder() -> None:
    """vLLM moves Triton's folder when it compiles but not when it loads a graph, so replicas would disagree on it."""
    folder = str(kind_named("triton").root(Path(envs.VLLM_CACHE_ROOT)))
    with contextlib.suppress(OSError):  # With a read-only home, Triton works only because it is moved.
        os.makedirs(folder, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["TRITON_CACHE_DIR"] = folder


def _note_graph_folder(arguments: Arguments) -> None:
    """The folder's path ends in <key>/rank_R_D/<prefix>."""
    folder = Path(os.path.abspath(arguments["cache_dir"]))
    for rank_folder in [above for above in folder.parents if re.fullmatch(r"rank_\d+_\d+", above.name)][:1]:
        _use(rank_folder)
        folder.mkdir(parents=True, exist_ok=True)


def _use(rank_folder: Path) -> None:
    """A graph holds its GPU's index, which is not in vLLM's key and which a peer's rank need not share."""
    process.caches.used.add(str(rank_folder.parent))
    note, device = rank_folder / "device_index", str(_device_index())
    used_here = rank_folder / "used_here.lock"  # A file of such a name is never shared.
    with contextlib.suppress(OSError):
        if note.exists() and note.read_text() != device:
            if used_here.exists():  # It is this host's own, and vLLM does with it what it would without us.
                return
            log.info("not using %s, which a peer compiled for another device index", rank_folder)
            shutil.rmtree(rank_folder)
        process.caches.notes |= {note: device, used_here: ""}
        used_here.touch()


def _device_index() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else -1


def _load_aot(load: Any, model: Any, aot_compilation_path: str) -> Any:
    """The path is <key>/rank_R_D/model."""
    _use(Path(os.path.abspath(aot_compilation_path)).parent)
    read = torch.compiler.load_compiled_function

    def read_and_complete(*args: Any, **kwargs: Any) -> Any:
        # vLLM calls this on what it has read. Plain Inductor's, as on a CPU, lacks it, and would be compiled again.
        loaded: Any = read(*args, **kwargs)
        if not hasattr(compiled := loaded._artifacts.compiled_fn, "finalize_loading"):
            compiled.finalize_loading = lambda config: None
        return loaded

    with replaced(torch.compiler, "load_compiled_function", read_and_complete):
        return load(model, aot_compilation_path)
