"""Cuts spans into pieces, the unit that is sent and verified. Small tensors share a piece."""

from itertools import accumulate, pairwise

import numpy as np

from modelexpress.weights.spans import Ints

_SMALLEST, _LARGEST = 1 << 20, 16 << 20
# Enough pieces for relays to overlap well, and few enough that the work per piece does not show.
_WANTED_PIECES = 2048


def _piece_size(nbytes: int) -> int:
    return min(max(1 << (nbytes // _WANTED_PIECES).bit_length(), _SMALLEST), _LARGEST)


class Pieces:
    """A piece is a run of fragments, and a fragment is part of one span. No piece crosses regions."""

    def __init__(self, region: Ints, size: Ints, *, apart: bool = False) -> None:
        """With `apart`, each span is cut as it would be alone."""
        self.nbytes = int(size.sum())
        self.piece_size = _piece_size(int(size.max()) if apart else self.nbytes)
        span_starts = np.cumsum(size) - size
        opens = span_starts if apart else span_starts[np.flatnonzero(np.diff(region, prepend=-1))]
        runs = [
            range(low, high, _piece_size(high - low) if apart else self.piece_size)
            for low, high in pairwise([*opens.tolist(), self.nbytes])
        ]
        piece_starts = np.array([at for run in runs for at in run], np.int64)
        # The pieces of each span, if they are apart.
        self.parts = [range(*ends) for ends in pairwise(accumulate(map(len, runs), initial=0))] if apart else []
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
