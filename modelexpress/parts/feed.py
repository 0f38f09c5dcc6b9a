"""Loads a model from a checkpoint's outline, with real values only where they are given."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import nn

from modelexpress.model.build.operations import storages
from modelexpress.model.build.outline import Outline, made_up_value
from modelexpress.model.memory import host_buffer
from modelexpress.parts.reading import Reading
from modelexpress.pieces.regions import ask_for_huge_pages

_LARGEST_FILLED_BYTES = 1 << 16
_EXPERT_WEIGHT = re.compile(r"\.experts\.(\d+)\.\w+\.weight(_packed)?$")


class Feed(NamedTuple):
    outline: Outline
    # Gives a tensor's real value, or None for a placeholder. It is asked in the order of the outline.
    value_of: Callable[[str], torch.Tensor | None] | None = None

    def load(self, model: nn.Module, reading: Reading, experts: Collection[int]) -> None:
        """`experts` are those that any layer of this rank holds."""
        for storage in storages(model.parameters()):
            if storage.device.type == "cpu":
                ask_for_huge_pages(storage.data_ptr(), storage.nbytes())
        with reading.watching():
            for entries in self.outline:
                model.load_weights(self._tensors(entries, reading, experts))  # type: ignore[operator]
        reading.exits, reading.history.is_reading = frozenset(reading.history.exits), False
        reading.outline = self.outline

    def _tensors(
        self, entries: list[tuple[str, str, list[int]]], reading: Reading, experts: Collection[int]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        values: dict[str, torch.Tensor] = {}
        for name, dtype_name, shape in entries:
            # A model takes long to pass over other ranks' experts. If it needed one, its signatures will not match.
            if not self.value_of and (expert := _EXPERT_WEIGHT.search(name)) and int(expert[1]) not in experts:
                continue
            if self.value_of and (real := self.value_of(name)) is not None:
                yield name, real
                continue
            # Making a placeholder is no part of the load, and is far quicker if no mode watches it.
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                value = values.get(dtype_name)
                if value is None:
                    value = values[dtype_name] = made_up_value(dtype_name)
                if (nbytes := math.prod(shape) * value.element_size()) <= _LARGEST_FILLED_BYTES:
                    tensor = value.expand(shape).clone(memory_format=torch.contiguous_format)
                else:
                    reading.history.give(name, tensor := host_buffer(nbytes).view(value.dtype).view(shape), value)
            yield name, tensor
