"""Runs a model's own `load_weights` on meta tensors, to see what it reads and what it fills."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors, get_tensor_load_numel

from modelexpress.engines.process import process
from modelexpress.engines.refit.plan import (
    CONSTANT_BUFFER,
    MetaWrites,
    Plan,
    layer_of,
    persistent_buffers,
    require_filled,
)
from modelexpress.engines.vllm import private
from modelexpress.refit.receiver.receiver import Tensors
from modelexpress.refit.run.run import Version


def plan(model: nn.Module, version: Version, optional: str, borrowed: Collection[str], tensors: Tensors) -> Plan:
    """Changes no weight, but must not run beside a forward pass. It needs no values for the `borrowed`."""
    process.require_awake()  # Loaders read the expert map.
    _name_loaders(model)
    live = {name: id(parameter) for name, parameter in model.named_parameters(remove_duplicate=False)}
    writes = _Writes()
    with _as_in_checkpoint(model, writes), torch.no_grad():
        with writes:
            type(model).load_weights(model, iter(tensors))  # type: ignore[attr-defined]
        twins = dict(model.named_parameters(remove_duplicate=False))
        # Tied parameters have a twin each, and filling one fills both.
        sources: defaultdict[object, set[frozenset[str]]] = defaultdict(set)
        for name, twin in twins.items():
            if _is_filled(layer_of(model, name), twin, writes):
                sources[live.get(name, name)].add(writes.origins(twin))
        filled = sources.keys() - _filled_only_as_a_head(model, live, writes)
        unfilled = [name for name in twins if live.get(name, name) not in filled and name not in borrowed]
        unfilled = [name for name in unfilled if not is_deferred_attention_layer(layer_of(model, name))]
        # GPTQ gives all experts biases, and drops them if the checkpoint has none.
        unfilled = [name for name in unfilled if name in live or not name.endswith((".w13_bias", ".w2_bias"))]
        kept = [name for name in unfilled if not writes.by_row(twins[name])]
        # A layer that gets anything is built anew, and cannot keep one of its parameters.
        lost = {name for name in kept if any(map(writes.by_row, layer_of(model, name).parameters(recurse=False)))}
        idle = [name for name, twin in _loadable_buffers(model) if not writes.by_row(twin)]
        stale = [name for name in idle if not CONSTANT_BUFFER.fullmatch(name.rpartition(".")[2])]
        require_filled(version, [*unfilled, *stale], optional, lost)
        tensors_of_layers = [*twins.values(), *model.buffers()]
        padded = {twin.shape for twin in tensors_of_layers if writes.by_row(twin).total() != twin.numel()}
        overfilled = {layer: calls for layer, calls in writes.calls.items() if writes.overfills(layer)}
    # What a draft borrows ends with the main model's values, whatever the draft's own tensors are.
    lent = {live[name] for name in borrowed}
    tied = [sorted(frozenset().union(*group)) for key, group in sources.items() if len(group) > 1 and key not in lent]
    return Plan(kept + stale, tied, writes.some_are_direct, idle, padded, overfilled)


def _name_loaders(model: nn.Module) -> None:
    """vLLM's reload asks each loader for its name, and a partial function has none. MiniMax's norms have those."""
    for layer in model.modules():
        parameters, _ = layerwise.get_layerwise_info(layer).restore_metadata
        for parameter in parameters.values():
            if isinstance(loader := vars(parameter).get("weight_loader"), functools.partial):
                vars(loader).setdefault("__name__", "partial")


def _filled_only_as_a_head(model: nn.Module, live: Mapping[str, int], writes: MetaWrites) -> set[int]:
    """vLLM skips a head that is tied to the embedding, except in a layerwise reload, so the head does not count."""
    heads = {name for name in live if name.endswith("lm_head.weight")}
    keys = {live[name] for name in heads}
    embeddings = [name for name in live.keys() - heads if live[name] in keys]
    filled = {live[name] for name in embeddings if writes.by_row(model.get_parameter(name))}
    return {live[name] for name in embeddings} - filled


def _loadable_buffers(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Attention layers derive their own, and no loader fills an expert map."""
    for name, layer, own_name, buffer in persistent_buffers(model):
        is_map = own_name in meta.SKIP_TENSORS and "expert" in own_name
        if not is_map and not is_deferred_attention_layer(layer):
            yield name, buffer


@contextlib.contextmanager
def _as_in_checkpoint(model: nn.Module, writes: "_Writes") -> Iterator[None]:
    """Gives every layer meta tensors in the form that its loaders expect, and afterwards undoes whatever was set."""
    saved = [(layer, dict(vars(layer))) for layer in model.modules()]
    try:
        for layer, _ in saved:
            for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
                vars(layer)[table] = vars(layer)[table].copy()
            meta.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
            for tensors in (layer._parameters, layer._buffers):
                tensors.update({name: writes.twin(each, layer) for name, each in tensors.items() if each is not None})
        vars(model)[private.TORCHAO_RELOADS.name] = False
        yield
    finally:
        for layer, before in saved:
            vars(layer).clear()
            vars(layer).update(before)


class _Writes(MetaWrites):
    def __init__(self) -> None:
        super().__init__()
        self._loader_depth, self.some_are_direct = 0, False
        self.calls: Counter[nn.Module] = Counter()  # Of each layer's loaders, those that wrote.
        self._elements: Counter[int] = Counter()  # By the storage, with each repetition.

    def twin(self, tensor: torch.Tensor, layer: nn.Module) -> Any:
        twin = meta.to_meta_tensor(tensor)
        load = private.UNWRAP_LOADER.of(layerwise)(twin)

        @functools.wraps(load, assigned=("__doc__",))
        def weight_loader(*args: Any, **kwargs: Any) -> Any:
            self._loader_depth += 1
            before = self._written(twin)
            try:
                return load(*args, **kwargs)
            finally:
                self._loader_depth -= 1
                self.calls[layer] += self._written(twin) > before

        twin.weight_loader = weight_loader
        return twin

    def note(self, view: torch.Tensor, sources: list[str]) -> None:
        self.some_are_direct |= not self._loader_depth
        self._elements[view.untyped_storage()._cdata] += view.numel()
        super().note(view, sources)

    def overfills(self, layer: nn.Module) -> bool:
        return any(self._written(twin) > get_tensor_load_numel(twin) for twin in get_layer_tensors(layer).values())

    def _written(self, twin: torch.Tensor) -> int:
        return self._elements[twin.untyped_storage()._cdata]


def _is_filled(layer: nn.Module, twin: torch.Tensor, writes: _Writes) -> bool:
    """vLLM would say nothing about a parameter that gets only some of its values."""
    counts = writes.by_row(twin)
    if counts.total() >= get_tensor_load_numel(twin):
        return True
    if not counts or not isinstance(layer, RoutedExperts):
        return False
    config = layer.moe_config
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    is_padded = sizes != (config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded)
    return is_padded and writes.fills_all_experts_alike(twin)
