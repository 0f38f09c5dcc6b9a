"""Runs a model's own `load_weights` on a second copy of it, on meta tensors, to see what it reads and fills."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import nn

from modelexpress.engines.patching import replaced
from modelexpress.engines.process import process
from modelexpress.engines.refit.plan import MetaWrites, Plan, layer_of, require_filled
from modelexpress.errors import RefitError
from modelexpress.refit.receiver.receiver import Tensors
from modelexpress.refit.run.run import Version


def empty_twin(runner: Any) -> nn.Module:
    """The model in the form that its loaders expect."""
    loader, meta = DefaultModelLoader(runner.load_config), SimpleNamespace(device="meta")
    twin: nn.Module = loader.initialize_model_for_startup(model_config=runner.model_config, device_config=meta)
    for module in twin.modules():
        if hasattr(module, "post_load_weights"):  # It only derives, and with kernels that need real memory.
            vars(module)["post_load_weights"] = lambda *args, **kwargs: None
    return twin


def plan(runner: Any, version: Version, optional: str, borrowed: Collection[str], tensors: Tensors) -> Plan:
    process.require_awake()
    twin, writes = empty_twin(runner), MetaWrites()
    _require_reloadable(runner.model, twin)
    with set_default_torch_dtype(runner.model_config.dtype), _on_this_thread(), torch.no_grad(), writes:
        twin.load_weights(iter(tensors))  # type: ignore[operator]
    named = [(name, parameter) for name, parameter in twin.named_parameters() if name not in borrowed]
    unfilled = [name for name, parameter in named if not _is_filled(layer_of(twin, name), parameter, writes)]
    require_filled(version, unfilled, optional)
    tied = [sorted(writes.origins(parameter)) for name, parameter in named if name.endswith("embed_tokens.weight")]
    return Plan(unfilled, [group for group in tied if len(group) > 1])


def _is_filled(layer: nn.Module, parameter: torch.Tensor, writes: MetaWrites) -> bool:
    if writes.by_row(parameter).total() >= parameter.numel() or isinstance(layer, RadixAttention):
        return True  # A checkpoint need not have the scales of the KV cache.
    if not isinstance(layer, FusedMoE) or not writes.fills_all_experts_alike(parameter):
        return False
    # Padding leaves less than half of an expert empty, and a missing gate or up projection leaves half.
    return 2 * writes.by_row(parameter).total() > parameter.numel()


def _require_reloadable(model: nn.Module, twin: nn.Module) -> None:
    """Loaders would convert values to what a layer holds now, such as FP8 without its scale."""
    live = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in twin.named_parameters():
        if name in live and (live[name].shape, live[name].dtype) != (parameter.shape, parameter.dtype):
            method: Any = type(vars(layer_of(model, name)).get("quant_method"))
            restore = QuantizeMethodBase.restore_weights_before_loading
            if issubclass(method, QuantizeMethodBase) and method.restore_weights_before_loading is restore:
                raise RefitError(
                    f"SGLang has repacked {name} with {method.__name__}, which cannot reload it. "
                    "Serve a checkpoint in the form that the trainer publishes."
                )


@contextlib.contextmanager
def _on_this_thread() -> Iterator[None]:
    """Some models load on a pool of threads, where their writes would go unseen."""
    submit, ours = ThreadPoolExecutor.submit, threading.current_thread()

    def submit_or_run(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if threading.current_thread() is not ours:
            return submit(pool, function, *args, **kwargs)
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future

    with replaced(ThreadPoolExecutor, "submit", submit_or_run):
        yield
