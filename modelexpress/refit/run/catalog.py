"""The tensors of a version, and which rank holds which block of each."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from modelexpress.errors import RefitError
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box
from modelexpress.parts.slices import Form
from modelexpress.refit import packing
from modelexpress.refit.packing import Cut
from modelexpress.refit.slices import OwnedSlice


class Catalog:
    def __init__(self, slices: Sequence[Sequence[OwnedSlice]]) -> None:
        """`slices` has each rank's. Raises unless they cover every tensor."""
        self.slices = slices
        forms: dict[str, Form] = {}
        self._places: dict[str, list[tuple[int, int]]] = {}
        for rank, held in enumerate(slices):
            for index, (name, dtype, shape, _) in enumerate(held):
                if (first := forms.setdefault(name, Form(dtype, shape))) != (dtype, shape):
                    raise RefitError(
                        f"{name} is {dtype}{list(shape)} on trainer rank {rank}, "
                        f"and {first.dtype}{list(first.shape)} on rank {self._places[name][0][0]}"
                    )
                self._places.setdefault(name, []).append((rank, index))
        if not forms:
            raise RefitError("it has no tensors")
        self.forms = {name: forms[name] for name in sorted(forms, key=_by_number)}
        for name, form in forms.items():
            list(self.cuts(name, [boxes.whole(form.shape)]))

    def cuts(self, name: str, wanted: Iterable[Box]) -> Iterator[tuple[int, Cut]]:
        """Each with its rank. Where ranks overlap, they agree, and the first supplies the block."""
        rest = list(filter(boxes.volume, wanted))
        for rank, index in self._places[name]:
            held = self.slices[rank][index].box
            yield from ((rank, (index, common)) for box in rest if (common := boxes.overlap(box, held)) is not None)
            rest = boxes.without(rest, held)
        if rest:
            raise RefitError(f"no trainer rank has published {name}{boxes.text(rest[0])}")

    @functools.cached_property
    def forms_digest(self) -> str:
        return packing.digest(repr(self.forms).encode())

    @functools.cached_property
    def overlaps(self) -> list[tuple[str, Box, list[tuple[int, int]]]]:
        """Each block that is in several slices, with the rank and the index of those."""
        found = []
        for name, places in self._places.items():
            by_box: dict[Box, list[tuple[int, int]]] = {}
            for rank, index in places:
                if boxes.volume(box := self.slices[rank][index].box):
                    by_box.setdefault(box, []).append((rank, index))
            found += [(name, box, same) for box, same in by_box.items() if len(same) > 1]
            # The boxes cover the tensor, so they are disjoint unless they add up to more than it.
            if sum(map(boxes.volume, by_box)) > boxes.volume(boxes.whole(self.forms[name].shape)):
                for first, second in itertools.combinations(by_box, 2):
                    if common := boxes.overlap(first, second):
                        found.append((name, common, [by_box[first][0], by_box[second][0]]))
        return found


def _by_number(name: str) -> list[str]:
    """Layer by layer, which lets an engine finish one before it starts the next."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
