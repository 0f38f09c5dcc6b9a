"""vLLM's reload finishes a layer once it has counted as many elements as the layer holds. This corrects that count."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors

from modelexpress.engines.patching import replaced
from modelexpress.engines.vllm import private
from modelexpress.errors import RefitError
from modelexpress.model.build.operations import written

_PLAIN = str | int | None


@contextlib.contextmanager
def counting_once(known: dict[int, tuple[object, Any]]) -> Iterator[None]:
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


@contextlib.contextmanager
def awaiting_last_calls(overfilled: Mapping[nn.Module, int]) -> Iterator[None]:
    """A value that is loaded twice counts twice, as the scale that an expert's gate and up projections share does.

    vLLM would finish such a layer early and drop its last tensors, so we keep its count short until its last call.
    """
    count, calls_left = layerwise.get_numel_loaded, dict(overfilled)
    layers = {id(tensor): layer for layer in overfilled for tensor in get_layer_tensors(layer).values()}

    def count_short(loader: Any, call: inspect.BoundArguments) -> Any:
        elements, result = count(loader, call)
        if elements and (layer := layers.get(id(call.args[0]))) is not None:
            calls_left[layer] -= 1
            if calls_left[layer] > 0:
                info = layerwise.get_layerwise_info(layer)
                elements = min(elements, info.load_numel_total - info.load_numel - 1)
        return elements, result

    with replaced(layerwise, "get_numel_loaded", count_short):
        yield


class DirectWrites(TorchDispatchMode):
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
