"""Divides a model's memory into parts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from modelexpress.model.spans import TensorSpans
from modelexpress.pieces.cutting import Segments

_NUMBERED = re.compile(r"(.*?\.)??\d+(?=\.|$)")
_LAST_STEP = re.compile(r"[.\[<][^.\[<]*$|^[^.\[<]*$")


class ExpertLayer(NamedTuple):
    """What an engine says about one module that holds experts."""

    path: str
    held: Sequence[int]  # The logical expert in each slot.
    total: int  # Of logical experts, on all ranks.
    # The tensors that the engine would move with an expert, each with a row for every slot. Empty if it cannot.
    movable: Sequence[torch.Tensor]


class Part(NamedTuple):
    layer: str
    slot: int | None  # None for whatever of the layer belongs to no single expert.
    spans: list[int]


class Division:
    """A layer is a module of experts, a numbered block of the model, or any other module that holds tensors."""

    def __init__(self, model: nn.Module, experts: Sequence[ExpertLayer]) -> None:
        self.experts = {layer.path: layer for layer in experts}
        self._layers: dict[str, str] = {}  # By module.
        for path, _ in model.named_modules():
            parent, numbered = self._layers.get(path.rpartition(".")[0]), _NUMBERED.match(path)
            inside = path if path in self.experts else parent if parent in self.experts else None
            self._layers[path] = inside or (numbered[0] if numbered else path)
        self.parts: list[Part] = []
        self.names: list[list[str]] = []  # Of each span's tensors.

    def module_of(self, path: str) -> str:
        while path not in self._layers:
            path = _LAST_STEP.sub("", path, count=1)
        return path

    def layer_of(self, path: str) -> str:
        return self._layers[self.module_of(path)]

    def owner_of(self, names: Sequence[str]) -> str:
        """The layer of memory that has all these names. A router's bias, say, is also named by its experts."""
        return min(map(self.layer_of, names), key=lambda layer: (layer in self.experts, layer))

    def __call__(self, names: Sequence[str], spans: TensorSpans) -> Segments:
        self.names = [[] for _ in range(spans.size.size)]
        for name, span in zip(names, spans.views[:, 1].tolist(), strict=True):
            if span >= 0:
                self.names[span].append(name)
        sizes, regions = spans.size.tolist(), spans.region.tolist()
        by_place = {place: span for span, place in enumerate(zip(spans.address.tolist(), sizes, strict=True))}
        owners = list(map(self.owner_of, self.names))
        by_slot: set[int] = set()
        for path, layer in self.experts.items():
            found = [by_place.get((rows.data_ptr(), rows.nbytes), -1) for rows in layer.movable if rows.numel()]
            is_plain = all(span >= 0 and owners[span] == path and not sizes[span] % len(layer.held) for span in found)
            if is_plain and len({regions[span] for span in found}) == 1:
                by_slot.update(found)

        groups: dict[tuple[int, str, bool], list[int]] = {}
        for span, owner in enumerate(owners):
            groups.setdefault((regions[span], owner, span in by_slot), []).append(span)
        self.parts, rows = [], []
        for (_, owner, has_slots), members in sorted(groups.items()):
            if has_slots:  # Their order must not depend on which aliases a kernel has made.
                members.sort(key=lambda span: min((len(name), name) for name in self.names[span]))
            for slot in range(len(self.experts[owner].held)) if has_slots else [None]:
                rows += [(span, *self.run(sizes[span], owner, slot), len(self.parts)) for span in members]
                self.parts.append(Part(owner, slot, members))
        return Segments(*np.array(rows, np.int64).reshape(-1, 4).T)

    def run(self, size: int, layer: str, slot: int | None) -> tuple[int, int]:
        """The offset and length of a part's bytes in a span of this size."""
        length = size if slot is None else size // len(self.experts[layer].held)
        return (slot or 0) * length, length
