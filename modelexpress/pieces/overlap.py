"""Which of our pieces another store holds, and where. Its own layout may be quite unlike ours."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from modelexpress.errors import SourceError
from modelexpress.pieces.cutting import Pieces, fragments_of
from modelexpress.pieces.fragments import Ints, running_total
from modelexpress.pieces.store import PieceStore
from modelexpress.wire import peer_pb2


class Placement(NamedTuple):
    """Where a store's pieces lie in its spans."""

    region: Ints  # These two have an entry for each span.
    size: Ints
    span: Ints  # These three have one for each fragment.
    offset: Ints
    length: Ints
    first: Ints  # Each piece's first fragment, and then their number.
    staged_regions: Ints  # Those on an accelerator.

    @classmethod
    def of(cls, store: PieceStore) -> "Placement":
        spans, pieces = store.spans, store.pieces
        staged = np.flatnonzero([region.is_staged for region in store.regions])
        return cls(spans.region, spans.size, pieces.span, pieces.offset, pieces.length, pieces.first, staged)

    def to_wire(self) -> peer_pb2.Placement:
        return peer_pb2.Placement(**{name: values.astype("<i8").tobytes() for name, values in self._asdict().items()})

    @classmethod
    def from_wire(cls, message: peer_pb2.Placement) -> "Placement":
        """Checks every bound, since a copy from a bad address ends a GPU's context."""
        arrays = [getattr(message, name) for name in cls._fields]
        if not any(len(array) % 8 for array in arrays):
            self = cls(*(np.frombuffer(array, "<i8") for array in arrays))
            if (
                all(((values >= 0) & (values < 1 << 56)).all() for values in self)
                and self.region.size == self.size.size > self.span.max(initial=-1)
                and [self.span.size] == [self.offset.size] == [self.length.size] == self.first[-1:].tolist()
                and (np.diff(self.first) > 0).all()
                and (self.length > 0).all()
                and (self.offset + self.length <= self.size[self.span]).all()
            ):
                return self
        raise SourceError("its list of parts is malformed: a piece lies outside its memory")

    def piece_starts(self) -> Ints:
        """Where each piece begins if they lie one after another, and then where the last one ends."""
        return running_total(self.length)[self.first]

    def is_staged(self, spans: Ints) -> np.ndarray:
        return np.isin(self.region[spans], self.staged_regions)


@dataclass(frozen=True, eq=False)
class Overlap:
    ours: Ints  # Our piece `ours[n]` is its piece `theirs[n]`.
    theirs: Ints
    placement: Placement  # Its own.
    version: int = 0  # Of the list of parts that says so, if one does.
    can_move: bool = False  # Whether it may put other bytes in those places.

    @classmethod
    def whole(cls, store: PieceStore) -> "Overlap":
        """With a store of our own layout."""
        pieces = np.arange(len(store.pieces))
        return cls(pieces, pieces, Placement.of(store))

    @classmethod
    def of_span(cls, store: PieceStore, span: int, *, is_staged: bool) -> "Overlap":
        """With a store that holds only this span, which is a part of ours."""
        zero, size = np.zeros(1, np.int64), store.spans.size[span : span + 1]
        alone = Pieces(zero, size)
        placement = Placement(zero, size, alone.span, alone.offset, alone.length, alone.first, zero[: int(is_staged)])
        return cls(np.array(store.pieces.parts[span]), np.arange(len(alone)), placement)

    @cached_property
    def pieces(self) -> int:
        """Ours, as the bits of an integer."""
        return as_set(self.ours)

    @cached_property
    def their_number(self) -> dict[int, int]:
        return dict(zip(self.ours.tolist(), self.theirs.tolist(), strict=True))

    def in_our_numbers(self, have: bytes) -> int:
        """`have` is the set of its pieces that it can send."""
        bits = np.unpackbits(np.frombuffer(have, np.uint8), count=self.placement.first.size, bitorder="little")
        return as_set(self.ours[bits[self.theirs] > 0]) if have else 0

    def places(self, cut: Pieces) -> tuple[Ints, Ints]:
        """For each of our fragments, its span and the offset in it. Both are 0 for a fragment that it lacks."""
        ours, theirs = cut.fragments_of(self.ours), fragments_of(self.placement.first, self.theirs)
        if not np.array_equal(cut.length[ours], self.placement.length[theirs]):
            raise SourceError("its pieces are not cut as ours are")
        span, offset = np.zeros((2, cut.span.size), np.int64)
        span[ours], offset[ours] = self.placement.span[theirs], self.placement.offset[theirs]
        return span, offset


def as_set(pieces: Ints) -> int:
    bits = np.zeros(pieces.max(initial=0) + 1, np.bool_)
    bits[pieces] = True
    return int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")
