"""Decides what a model's weights are."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from modelexpress.errors import SettingsError, WeightsError
from modelexpress.model.contents import ModelContents, Scope, add_tensor
from modelexpress.model.scalars import Baseline, Scalars
from modelexpress.model.weights import Divide, Weights
from modelexpress.pieces.layout import Layout
from modelexpress.pieces.manifest import Place

Model = nn.Module | Mapping[str, torch.Tensor]

# Where Linux puts heaps and mappings on x86-64 and AArch64.
_USER_ADDRESSES = range(1 << 46, 1 << 48)
_LARGEST_POINTER_TABLE = 1 << 16


def discover(
    model: Model,
    scope: Scope = Scope(),  # noqa: B008
    baseline: Baseline | None = None,
    facts: Mapping[str, str] | None = None,
) -> Weights:
    """Without a baseline, every number and flag counts as state. `facts` join the layout."""
    with collector_paused():
        if isinstance(model, nn.Module):
            return from_contents(ModelContents(model, scope), baseline, facts or {})
        return _from_mapping(model)


class FirstLoad(NamedTuple):
    layout: Layout
    places: frozenset[Place]  # Of its scalars.
    constants: Mapping[str, torch.Tensor]  # Tensors that owe nothing to the weights, and that serving may convert.


def rediscover(model: nn.Module, scope: Scope, baseline: Baseline, first: FirstLoad, divide: Divide) -> Weights:
    """The weights of a model that has been serving and was then reloaded, less what serving has added, which no
    newly built model has."""
    layout, places, constants = first
    with collector_paused():
        contents = ModelContents(model, scope)
        scalars = Scalars(contents, baseline, _address_test(contents))
    scalars.copied = {place: v for place, v in scalars.copied.items() if place in places or type(v) is float}
    now = {**scalars.facts, **contents.classes}
    facts = {key: now.get(key, before) for key, before in layout.facts.items()}
    tensors = {name: contents.tensors[name] for name in layout.names if name in contents.tensors} | dict(constants)
    weights = Weights(tensors, facts, scalars, frozenset(tensors.keys() - contents.checkpointed), divide=divide)
    if weights.layout.digest != layout.digest:
        raise WeightsError(f"it differs from a newly built model: {weights.layout.first_difference(layout)}")
    return weights


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Discovery makes objects for each tensor and no garbage, yet would set off several full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _from_mapping(model: Mapping[str, torch.Tensor]) -> Weights:
    if set(map(type, model.values())) <= {torch.Tensor, nn.Parameter}:
        return Weights(model, {})
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in model.items():
        add_tensor(tensors, name, tensor)
    return Weights(tensors, {})


def from_contents(
    contents: ModelContents,
    baseline: Baseline | None,
    facts: Mapping[str, str],
    left_out: Collection[str] = (),
    divide: Divide | None = None,
) -> Weights:
    """`left_out` names tensors that each process makes for itself."""
    is_address = _address_test(contents)
    tensors = {
        name: tensor
        for name, tensor in contents.tensors.items()
        if name in contents.checkpointed or not (name in left_out or _holds_pointers(tensor, is_address))
    }
    scalars = Scalars(contents, baseline, is_address)
    derived = frozenset(tensors.keys() - contents.checkpointed)
    return Weights(tensors, {**scalars.facts, **contents.classes, **facts}, scalars, derived, divide=divide)


def check_model(model: object) -> None:
    if isinstance(model, nn.Module):
        return
    if not isinstance(model, Mapping):
        raise SettingsError(f"weights must be an nn.Module or a mapping of names to tensors, not {type(model)}")
    plain = set(map(type, model)) <= {str} and set(map(type, model.values())) <= {torch.Tensor, nn.Parameter}
    for name, tensor in () if plain else model.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise SettingsError(f"weights must map names to tensors, but {name!r} maps to {type(tensor)}")


def require_memory(model: Model, weights: Weights) -> None:
    """A model left on the meta device has a layout but no bytes, so a pull would succeed and fill nothing."""
    if not any(form.endswith("on meta") for form in weights.layout.forms):
        return
    for name, tensor in model.named_parameters() if isinstance(model, nn.Module) else model.items():
        if tensor.is_meta:
            raise WeightsError(f"{name} is on the meta device. Give it memory first, for example with to_empty().")


def _address_test(contents: ModelContents) -> Callable[[int], bool]:
    """Kernels keep raw pointers in integers. A source's would crash a target."""
    on_device = [tensor.untyped_storage() for tensor in contents.tensors.values() if tensor.is_cuda or tensor.is_xpu]
    # Device addresses can be small numbers, but never this small.
    ranges = [range(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in on_device if s.data_ptr() >= 1 << 32]
    return lambda value: value in _USER_ADDRESSES or (value >= 1 << 32 and any(value in r for r in ranges))


def _holds_pointers(tensor: torch.Tensor, is_address: Callable[[int], bool]) -> bool:
    if tensor.dtype not in (torch.int64, torch.uint64) or tensor.is_meta or tensor.layout != torch.strided:
        return False
    if tensor.numel() > _LARGEST_POINTER_TABLE:
        return False
    values = [value for value in tensor.flatten().tolist() if value]
    return bool(values) and all(map(is_address, values))
