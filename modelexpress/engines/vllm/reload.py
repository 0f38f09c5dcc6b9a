"""Runs a model's own `load_weights`: on meta tensors to see what it reads, and in vLLM's reload to install."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel
from vllm.utils.torch_utils import set_default_torch_dtype

from modelexpress.engines.vllm.cpu_reload import repacking
from modelexpress.errors import RefitError
from modelexpress.refit.deferred import written
from modelexpress.refit.receiver import Receiver, Tensors
from modelexpress.refit.run import Version

# Parameters that a checkpoint may leave out, since vLLM derives them or has a default.
_OPTIONAL = re.compile(r"(.*_)?(input_(global_)?scale|input_zero_point|g_idx\w*)|([qkv]|prob)_(scale|zero_point)")
_NAMED = 3


def plan(receiver: Receiver, version: Version, model: nn.Module, optional: str = "") -> None:
    """Changes nothing in the model, but must not run beside a forward pass."""
    if receiver.is_planned(version):
        return
    # Tied parameters have a twin each, and filling one fills both.
    live = {name: id(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)}
    with receiver.planning(version) as tensors, _as_in_checkpoint(model), torch.no_grad():
        with _Writes() as writes:
            type(model).load_weights(model, iter(tensors))  # type: ignore[attr-defined]
        twins = dict(model.named_parameters(remove_duplicate=False))
        filled = {live.get(name, name) for name, twin in twins.items() if _is_filled(model, name, twin, writes)}
        unfilled = [name for name in twins if live.get(name, name) not in filled]
        if lacking := [name for name in unfilled if not (optional and re.search(optional, name))]:
            more = f" and {len(lacking) - _NAMED} more" if len(lacking) > _NAMED else ""
            raise RefitError(
                f"{version.stamp} does not fill {', '.join(lacking[:_NAMED])}{more}. "
                "Publish every tensor of the checkpoint, frozen ones too."
            )


@contextlib.contextmanager
def _as_in_checkpoint(model: nn.Module) -> Iterator[None]:
    """Gives every layer meta tensors in the form that its loaders expect, and afterwards undoes whatever was set."""
    saved = [(layer, dict(vars(layer))) for layer in model.modules()]
    try:
        for layer, _ in saved:
            for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
                vars(layer)[table] = vars(layer)[table].copy()
            meta.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
            for tensors in (layer._parameters, layer._buffers):
                tensors.update({name: _twin(tensor) for name, tensor in tensors.items() if tensor is not None})
        vars(model)["_do_torchao_reload"] = False
        yield
    finally:
        for layer, before in saved:
            vars(layer).clear()
            vars(layer).update(before)


def _twin(tensor: torch.Tensor) -> Any:
    twin = meta.to_meta_tensor(tensor)
    if hasattr(twin, "weight_loader"):  # An earlier reload leaves its wrapper on.
        twin.weight_loader = layerwise._get_original_loader(twin)
    return twin


class _Writes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._views: defaultdict[int, set[tuple[int, torch.Size, tuple[int, ...]]]] = defaultdict(set)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for view in written(func, args, kwargs or {}) if func._schema.is_mutable else ():
            if view.is_meta:
                self._views[view.untyped_storage()._cdata].add((int(view.storage_offset()), view.shape, view.stride()))
        return func(*args, **kwargs or {})

    def by_row(self, tensor: torch.Tensor) -> Counter[int]:
        """The number of elements written, by the row in which each write starts."""
        counts: Counter[int] = Counter()
        for offset, shape, _ in self._views[tensor.untyped_storage()._cdata]:
            counts[offset // max(tensor.stride(0), 1) if tensor.ndim else 0] += shape.numel()
        return counts


def _is_filled(model: nn.Module, path: str, twin: torch.Tensor, writes: _Writes) -> bool:
    """vLLM would leave the rest of a parameter uninitialised, and say nothing."""
    owner, _, name = path.rpartition(".")
    counts, layer = writes.by_row(twin), model.get_submodule(owner)
    if counts.total() >= get_tensor_load_numel(twin):
        return True
    if not counts:
        return bool(_OPTIONAL.fullmatch(name))
    if not isinstance(layer, RoutedExperts):
        return False
    config = layer.moe_config
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    is_padded = sizes != (config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded)
    return is_padded and len(counts) in (1, len(twin)) and len(set(counts.values())) == 1


def install(model: Any, model_config: Any, device: torch.device, tensors: Tensors) -> None:
    """Every tensor keeps its address. After a failure the model holds a mixture, and can be reloaded again."""
    has_modes = hasattr(reload, "start_reload")  # From 0.35.
    completing = repacking(model) if device.type == "cpu" else contextlib.nullcontext()
    with torch.no_grad(), set_default_torch_dtype(model_config.dtype), completing:
        try:
            reload.start_reload(model) if has_modes else reload.initialize_layerwise_reload(model)
            model.load_weights(iter(tensors))
            if has_modes:
                reload.finish_reload(model, model_config, device)
            else:
                reload.finalize_layerwise_reload(model, model_config)
        except BaseException:
            _abandon(model)
            raise


def _abandon(model: nn.Module) -> None:
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.can_load() and info.kernel_tensors is not None:
            layerwise._place_kernel_tensors(layer, info)
        info.reset()
