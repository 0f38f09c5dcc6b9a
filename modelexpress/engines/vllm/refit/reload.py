"""Installs a version through vLLM's own reload, and closes the gaps in that which would go unnoticed."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors
from vllm.utils.torch_utils import set_default_torch_dtype

from modelexpress.engines.patching import replaced
from modelexpress.engines.refit.copies import Copies, refill_copies
from modelexpress.engines.refit.plan import Plan
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.identity.fields import MOVES_EXPERTS
from modelexpress.engines.vllm.refit.cpu_reload import refuse_unreloadable_kernels, repacking
from modelexpress.errors import RefitError
from modelexpress.model.build.operations import written
from modelexpress.refit.receiver.receiver import Tensors

_HAS_MODES = hasattr(reload, "start_reload")  # From 0.34.
_PLAIN = str | int | None
COPIES: Copies = {
    private.COMBINED_GATES: lambda layer, copy: copy.copy_(
        torch.cat([layer.gate.weight, layer.shared_expert_gate.weight])
    ),
    private.INDEXER_IN_FLOAT32: lambda layer, copy: copy.copy_(layer.wk_weights_proj.weight[layer.head_dim :].t()),
    private.MERGED_CONVOLUTIONS: lambda layer, copy: copy.copy_(
        torch.cat([each.weight.flatten(1) for each in (layer.q_conv1d, layer.k_conv1d, layer.v_conv1d)])
    ),
    private.MAMBA_D_IN_BFLOAT16: lambda layer, copy: copy.copy_(layer.D),
}


def refuse_unreloadable(config: Any, model: nn.Module, device: torch.device) -> None:
    if moving := [name for name in MOVES_EXPERTS.split() if getattr(config.parallel_config, name)]:
        raise RefitError(f"{moving[0]} moves experts while serving, and a reload would fill their first slots")
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        raise RefitError("vLLM's reload does not support offloaded weights. Start it without CPU offload.")
    if not _HAS_MODES and hasattr(model, "process_weights_after_loading"):
        raise RefitError(f"this vLLM's reload does not redo what {type(model).__name__} derives. Use 0.34 or later.")
    if device.type == "cpu":
        refuse_unreloadable_kernels(model)


def install(model: Any, model_config: Any, device: torch.device, tensors: Tensors, plan: Plan) -> None:
    """Every tensor keeps its address. After a failure the model holds a mixture, and can be reloaded again."""
    materialize = meta.materialize_meta_tensor

    def zeroed(tensor: torch.Tensor) -> Any:
        """Padding is never loaded, and would be whatever the memory held."""
        made = materialize(tensor)
        if made.shape in plan.padded_shapes or not made.is_contiguous():
            made.untyped_storage().fill_(0)
        return made

    with (
        torch.no_grad(),
        _keeping(model, plan.idle_buffers),
        set_default_torch_dtype(model_config.dtype),
        replaced(meta, "materialize_meta_tensor", zeroed),
        _counting_once(plan.loader_calls),
        repacking(model) if device.type == "cpu" else contextlib.nullcontext(),
    ):
        try:
            reload.start_reload(model) if _HAS_MODES else reload.initialize_layerwise_reload(model)
            with _DirectWrites(model).followed() if plan.writes_directly else contextlib.nullcontext():
                model.load_weights(iter(tensors))
            if _HAS_MODES:
                reload.finish_reload(model, model_config, device)
            else:
                reload.finalize_layerwise_reload(model, model_config)
        except BaseException:
            _abandon(model)
            raise
    refill_copies(model, COPIES)


@contextlib.contextmanager
def _keeping(model: nn.Module, buffers: Sequence[str]) -> Iterator[None]:
    saved = [(buffer, buffer.clone()) for name, buffer in model.named_buffers() if name in buffers]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)


@contextlib.contextmanager
def _counting_once(known: dict[int, tuple[object, Any]]) -> Iterator[None]:
    """vLLM runs each loader twice, the first time only to count what it copies. That is most of a reload's Python.

    For a matrix the count follows from the shapes, so the last install's is reused while the calls are the same.
    """
    count, calls = layerwise.get_numel_loaded, 0

    def count_or_recall(loader: Any, call: inspect.BoundArguments) -> Any:
        nonlocal calls
        form = _form_of_call(call)
        number = calls = calls + 1
        if number in known and known[number][0] != form:
            known.clear()  # The tensors come in another order, so these numbers now mean other calls.
        if number in known:
            return known[number][1]
        counted = count(loader, call)
        # A loader that calls other loaders must run every time, since vLLM has to see those calls too.
        if form is not None and calls == number:
            known[number] = form, counted
        return counted

    with replaced(layerwise, "get_numel_loaded", count_or_recall):
        yield


def _form_of_call(call: inspect.BoundArguments) -> object:
    """The shapes and options of a call, or None if its count could depend on values, as a single scale's can."""
    values = [*call.args, *call.kwargs.values()]
    if all(value.ndim > 1 if isinstance(value, torch.Tensor) else isinstance(value, _PLAIN) for value in values):
        return [(value.dtype, value.shape) if isinstance(value, torch.Tensor) else value for value in values]
    return None


class _DirectWrites(TorchDispatchMode):
    """Models such as GPT-OSS write to some parameters without their `weight_loader`. In a layerwise reload those are
    meta tensors, so the values would be lost and the old ones put back."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_counting = False
        self._copied: defaultdict[object, dict[object, int]] = defaultdict(dict)
        self._places = {
            tensor.untyped_storage()._cdata: (path, layer, name)
            for path, layer in model.named_modules()
            for name, tensor in get_layer_tensors(layer).items()
            if tensor.is_meta
        }

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        count = layerwise.get_numel_loaded

        def count_unfollowed(*args: Any) -> Any:
            """vLLM runs each loader on the meta tensor first, and again later on a real one."""
            self._is_counting = True
            try:
                return count(*args)
            finally:
                self._is_counting = False

        with replaced(layerwise, "get_numel_loaded", count_unfollowed), self:
            yield

    def _place(self, tensor: torch.Tensor) -> tuple[str, nn.Module, str] | None:
        return self._places.get(tensor.untyped_storage()._cdata) if tensor.is_meta else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        changed = [] if self._is_counting else written(func, args, kwargs)
        if not changed or not (place := self._place(changed[0])):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, self._real, (args, kwargs))
        func(*args, **kwargs)
        info = layerwise.get_layerwise_info(layer := place[1])
        # Counting a value twice would finish the layer early, and vLLM would drop the rest of it.
        view, copied = changed[0], self._copied[place]
        if func is torch.ops.aten.copy_.default:
            before, whole = sum(copied.values()), getattr(layer, place[2]).numel()
            copied[view.storage_offset(), view.shape, view.stride()] = view.numel()
            info.load_numel += min(sum(copied.values()), whole) - min(before, whole)
        info.load_numel = info.load_numel or 0.5  # With none, vLLM would put the old values back.
        if info.load_numel >= info.load_numel_total:
            private.FINISH_LAYER.of(layerwise)(layer, info)
        return changed[0]

    def _real(self, view: torch.Tensor) -> torch.Tensor:
        if not (place := self._place(view)):
            return view
        path, layer, name = place
        info = layerwise.get_layerwise_info(layer)
        if not info.can_load() or is_deferred_attention_layer(layer) or name in dict(info.loaded_weights):
            raise RefitError(f"the model writes to {path}.{name} in a way that vLLM's reload cannot follow")
        meta.materialize_layer(layer, info)
        storage = getattr(layer, name).untyped_storage()
        empty = torch.empty(0, dtype=view.dtype, device=storage.device)
        return empty.set_(storage, view.storage_offset(), view.shape, view.stride())


def _abandon(model: nn.Module) -> None:
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.can_load() and info.kernel_tensors is not None:
            private.RESTORE_LAYER.of(layerwise)(layer, info)
        info.reset()
