"""What the modes that follow a load need to know about each of torch's operations."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch


def named_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((spec.name for spec in func._schema.arguments), args, strict=False)), **kwargs}


def written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, but: str = "") -> list[torch.Tensor]:
    """The tensors that an operation changes. Arguments whose names contain the text `but` are left out."""
    if not func._schema.is_mutable:
        return []
    values = named_arguments(func, args, kwargs)
    names = [spec.name for spec in func._schema.arguments if spec.alias_info and spec.alias_info.is_write]
    return list(tensors_in(values.get(name) for name in names if not (but and but in name)))


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


@functools.cache
def only_views(func: Any) -> bool:
    """In inference mode, an operation such as `reshape` arrives before it is decided whether it copies."""
    return bool(getattr(func, "is_view", False)) and not func._can_decompose() and "lift" not in func.__name__


def storages(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if type(value) is torch.Tensor and value.layout == torch.strided:  # The usual case, by a shorter way.
            if not value.is_meta and torch._C._has_storage(value):
                yield value.untyped_storage()
        elif isinstance(value, list | tuple):
            yield from storages(value)
        elif hasattr(value, "__tensor_flatten__"):
            yield from storages(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            with torch._C.DisableTorchFunction():
                has_memory = value.layout == torch.strided and not value.is_meta and torch._C._has_storage(value)
                storage = value.untyped_storage() if has_memory else None
            if storage is not None:
                yield storage
