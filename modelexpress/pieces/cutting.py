"""Cuts spans into pieces, the unit that is sent and verified. Small tensors share a piece."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np

from modelexpress.pieces.fragments import Ints, running_total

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

    def fragments(self, piece: int) -> slice:
        """Indexes `span`, `offset` and `length`."""
        return slice(self._first[piece], self._first[piece + 1])

    def fragments_of(self, pieces: Sequence[int]) -> Ints:
        """The same for many pieces at once."""
        return indexes([self.fragments(piece) for piece in pieces])[0]

    def by_region(self, pieces: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """The same pieces in the same order, cut wherever the region changes."""
        return ((region, list(group)) for region, group in groupby(pieces, self.region.__getitem__))


def indexes(runs: Sequence[slice]) -> tuple[Ints, Ints]:
    """The indexes in all these slices, and how many each slice has."""
    firsts, ends = np.array([(run.start, run.stop) for run in runs], np.int64).reshape(-1, 2).T
    before = running_total(ends - firsts)
    return np.arange(before[-1]) + np.repeat(firsts - before[:-1], ends - firsts), ends - firsts
