"""Runs a model's own `load_weights` on a second copy of it, on meta tensors, to see what it reads and fills."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.model_loader.weight_utils import default_weight_loader
from torch import nn

from modelexpress.engines.patching import replaced
from modelexpress.engines.process import process
from modelexpress.engines.refit.plan import (
    CONSTANT_BUFFER,
    LOADER_ERRORS,
    MetaWrites,
    Plan,
    layer_of,
    persistent_buffers,
    require_filled,
)
from modelexpress.engines.sglang import private
from modelexpress.errors import RefitError
from modelexpress.refit.receiver.deferred import rows_at_hand
from modelexpress.refit.receiver.receiver import Tensors
from modelexpress.refit.run.run import Version

# SGLang's Gemma 2 and Voxtral each compute one more, and its Humming kernels keep scratch memory in one.
_CONSTANT_BUFFER = re.compile(f"{CONSTANT_BUFFER.pattern}|normalizer|mel_filters|locks")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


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

    def attempt(tensors: Tensors) -> Plan:
        # From 1.0, a draft is built and loaded under settings of its own.
        with getattr(runner, private.OWN_SETTINGS.name, contextlib.nullcontext)():
            return _plan_as_given(runner, version, optional, borrowed, tensors)

    try:
        return attempt(tensors)
    except (RefitError, *LOADER_ERRORS):
        # Only some of SGLang's models read stacked experts, and nothing but a trial says which.
        if not any(_STACKED.fullmatch(name) and tensor.ndim == 3 for name, tensor in tensors):
            raise
    return dataclasses.replace(attempt(split_experts(tensors)), splits_experts=True)


def split_experts(tensors: Tensors) -> Tensors:
    """Transformers stacks a layer's experts in two tensors. These are views of them, under the checkpoint's names.

    An install gets only this rank's experts, since the others would lengthen its pause.
    """
    split = []
    for name, tensor in tensors:
        if not (found := _STACKED.fullmatch(name)) or tensor.ndim != 3:
            split.append((name, tensor))
            continue
        matrices = ["gate_proj", "up_proj"] if found[2] == "gate_up_proj" else ["down_proj"]
        for matrix, stack in zip(matrices, tensor.chunk(len(matrices), dim=1), strict=True):
            split += [(f"{found[1]}.{number}.{matrix}.weight", stack[number]) for number in rows_at_hand(tensor)]
    return split


def _plan_as_given(runner: Any, version: Version, optional: str, borrowed: Collection[str], tensors: Tensors) -> Plan:
    twin, writes = empty_twin(runner), MetaWrites()
    _require_reloadable(runner.model, twin)
    with set_default_torch_dtype(runner.model_config.dtype), _on_this_thread(), torch.no_grad(), writes:
        twin.load_weights(iter(tensors))  # type: ignore[operator]
    named = [(name, parameter) for name, parameter in twin.named_parameters() if name not in borrowed]
    unfilled = [name for name, parameter in named if not _is_filled(layer_of(twin, name), parameter, writes)]
    unfilled += [name for name, buffer in _stored_buffers(twin) if not writes.by_row(buffer)]
    require_filled(version, unfilled, optional)
    with torch.no_grad(), writes:  # This comes last, since an install does not make these writes.
        heads = _read_tied_heads(twin, dict(tensors))
    embeddings = [each for name, each in named if name.endswith("embed_tokens.weight") or id(each) in heads]
    return Plan(unfilled, [group for each in embeddings if len(group := sorted(writes.origins(each))) > 1])


def _read_tied_heads(twin: nn.Module, tensors: Mapping[str, torch.Tensor]) -> set[int]:
    """Loaders skip a head that is tied to the embedding. It must be pulled all the same, to see that it is equal."""
    first_names, heads = dict(twin.named_parameters()), set()
    for name, parameter in twin.named_parameters(remove_duplicate=False):
        if name.endswith("lm_head.weight") and name in tensors and name not in first_names:
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensors[name])
            heads.add(id(parameter))
    return heads


def _stored_buffers(twin: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, _, own_name, buffer in persistent_buffers(twin):
        if buffer.is_meta and not _CONSTANT_BUFFER.fullmatch(own_name):
            yield name, buffer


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
        if name not in live and ".base_layer.".join(name.rsplit(".", 1)) in live:
            raise RefitError(
                f"a LoRA layer hides {name} from the model's loader, which would leave it as it is. "
                "Start SGLang without LoRA for that layer."
            )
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
