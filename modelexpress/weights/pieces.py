"""Cuts spans into pieces, the unit that is sent and verified. Small tensors share a piece."""

from itertools import pairwise

import numpy as np

from modelexpress.weights.spans import Ints

_SMALLEST, _LARGEST = 1 << 20, 16 << 20
# Enough pieces for relays to overlap well, and few enough that the work per piece does not show.
_WANTED_PIECES = 2048


class Pieces:
    """A piece is a run of fragments, and a fragment is part of one span. No piece crosses regions."""

    def __init__(self, region: Ints, size: Ints) -> None:
        self.nbytes = int(size.sum())
        wanted = 1 << (self.nbytes // _WANTED_PIECES).bit_length()
        self.piece_size = min(max(wanted, _SMALLEST), _LARGEST)
        span_starts = np.cumsum(size) - size
        edges = [*span_starts[np.flatnonzero(np.diff(region, prepend=-1))].tolist(), self.nbytes]
        piece_starts = np.array(
            [at for low, high in pairwise(edges) for at in range(low, high, self.piece_size)],
            np.int64,
        )
        cuts = np.sort(np.concatenate([span_starts, piece_starts]), kind="stable")
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]

        self.span: Ints = np.searchsorted(span_starts, cuts, side="right") - 1
        self.offset: Ints = cuts - span_starts[self.span]
        self.length: Ints = np.diff(cuts, append=self.nbytes)
        first = np.searchsorted(cuts, piece_starts)
        self.region: list[int] = region[self.span[first]].tolist()
        self.size: list[int] = np.diff(piece_starts, append=self.nbytes).tolist()
        self._first: list[int] = [*first.tolist(), cuts.size]

    def __len__(self) -> int:
        return len(self.size)

    def fragments(self, piece: int, only: int | None = None) -> slice:
        """Indexes `span`, `offset` and `length`."""
        return slice(self._first[piece], self._first[piece + 1]) if only is None else slice(only, only + 1)
