"""The blocks of the checkpoint's tensors that a rank holds. Each version lands in the same ones."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from modelexpress.errors import RefitError
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box

_Copy = tuple[tuple[slice, ...] | None, torch.Tensor]  # Where it goes, or None for everywhere, and what goes there.


class Blocks:
    def __init__(self, blocks: Iterable[tuple[str, Box, torch.Tensor]] = ()) -> None:
        self.by_name: dict[str, list[tuple[Box, torch.Tensor]]] = defaultdict(list)
        self._copies: dict[tuple[str, Box], list[_Copy]] = {}
        for name, box, block in blocks:
            self.by_name[name].append((box, block))

    def whole(self, name: str, shape: tuple[int, ...]) -> torch.Tensor | None:
        """None unless one block is all of the tensor."""
        held = self.by_name.get(name, ())
        return held[0][1] if len(held) == 1 and held[0][1].shape == shape else None

    def rows(self, name: str) -> list[int]:
        return sorted({row for box, _ in self.by_name.get(name, ()) for row in box[0]})

    def fill(self, into: torch.Tensor, name: str, box: Box) -> torch.Tensor:
        """Each install makes the same copies while the engine is paused, so they are worked out only once."""
        if (copies := self._copies.get((name, box))) is None:
            copies = self._copies[name, box] = self._copies_for(name, box)
        for place, part in copies:
            (into if place is None else into[place]).copy_(part)
        return into

    def _copies_for(self, name: str, box: Box) -> list[_Copy]:
        parts = [(boxes.overlap(box, held), held, block) for held, block in self.by_name.get(name, ())]
        found = [(common, held, block) for common, held, block in parts if common is not None]
        if sum(boxes.volume(common) for common, _, _ in found) != boxes.volume(box):
            raise RefitError(f"the engine read {name}{boxes.text(box)}, which it did not when the refit was planned")
        return [
            (None if common == box else boxes.within(common, box), block[boxes.within(common, held)])
            for common, held, block in found
        ]
