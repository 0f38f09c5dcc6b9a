"""A captured graph reads each tensor where it lay at the capture, and has each plain number built in."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from modelexpress.engines.patching import PrivateName
from modelexpress.errors import RefitError

_Found = Mapping[Any, torch.Tensor]  # By the place where each is kept.


@contextlib.contextmanager
def keeping_addresses(model: nn.Module, find: Callable[[], _Found]) -> Iterator[None]:
    """An engine's reload makes some derived tensors anew. Those that `find` gives move back into their old memory."""
    before = find()
    try:
        yield
    finally:  # After a failure too, or the update that repairs it would not know the old memory.
        _move_back(model, before, find())


@torch.inference_mode()
def _move_back(model: nn.Module, before: _Found, after: _Found) -> None:
    remade = [(old, new) for place, new in after.items() if (old := before.get(place, new)) is not new]
    of_parameters = set(map(_memory, model.parameters())) if remade else set()
    for old, new in remade:
        if _memory(old) == _memory(new) or _form(old) != _form(new) or _memory(new) in of_parameters:
            continue
        if _memory(old) not in of_parameters:
            # An expanded tensor repeats one element along an axis, and torch writes to that only once.
            once = tuple(slice(None if stride else 1) for stride in old.stride())
            old[once].copy_(new[once])
        elif not torch.equal(_bits(old), _bits(new)):  # Only the engine writes to a parameter.
            continue
        new.set_(old.untyped_storage(), old.storage_offset(), old.shape, old.stride())


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Not every device compares floats of 8 bits."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _form(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape, [stride == 0 for stride in tensor.stride()]


class FixedScales:
    """Most kernels for attention take the scales of an FP8 KV cache as plain numbers, and keep the first ones."""

    def __init__(self, model: nn.Module, names: Sequence[PrivateName], keeps_them: Callable[[Any], bool]) -> None:
        self._first = [
            (path, layer, name, vars(layer)[name])
            for path, layer in model.named_modules()
            for name in (each.name for each in names)
            if name in vars(layer) and keeps_them(layer)
        ]

    def require_unchanged(self) -> None:
        for path, layer, name, first in self._first:
            if (now := vars(layer)[name]) != first:
                raise RefitError(
                    f"{path}.{name} has changed from {first} to {now}, and the engine's kernels would keep the first. "
                    "Start the server from a checkpoint with the scales of the KV cache that you publish."
                )
