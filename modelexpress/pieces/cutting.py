"""Cuts spans into pieces, the unit that is sent and verified. Small tensors share a piece."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from modelexpress.pieces.fragments import Ints, running_total

_SMALLEST, _LARGEST = 1 << 20, 16 << 20
# Enough pieces for relays to overlap well, and few enough that the work per piece does not show.
_WANTED_PIECES = 2048
# A shard has hundreds of parts, so each needs only a few pieces.
_WANTED_PIECES_OF_A_PART = 4


def _piece_size(nbytes: int, wanted: int = _WANTED_PIECES) -> int:
    return min(max(1 << (nbytes // wanted).bit_length(), _SMALLEST), _LARGEST)


def piece_size_of_part(nbytes: int) -> int:
    """It depends on the part alone, so that every rank which holds the part cuts it alike."""
    return _piece_size(nbytes, _WANTED_PIECES_OF_A_PART)


class Segments(NamedTuple):
    """Runs of bytes within spans, in the order in which they are cut. Those of one part are neighbours."""

    span: Ints
    offset: Ints
    length: Ints
    part: Ints

    @classmethod
    def of_spans(cls, size: Ints, part: Ints | None = None) -> "Segments":
        """By default, each span is a part."""
        span = np.arange(size.size)
        return cls(span, np.zeros_like(size), size, span if part is None else part)


class Pieces:
    """A piece is a run of fragments, and a fragment is a run of one span. No piece crosses regions or parts."""

    def __init__(
        self, region: Ints, size: Ints, parts: Segments | None = None, piece_size: Callable[[int], int] = _piece_size
    ) -> None:
        """With `parts`, each part is cut as it would be alone. A part must lie in one region."""
        segments = parts or Segments.of_spans(size, region)
        self.nbytes = int(segments.length.sum())
        starts = np.cumsum(segments.length) - segments.length
        opens = starts[np.flatnonzero(np.diff(segments.part, prepend=-1))]
        runs = [
            range(low, high, piece_size(high - low if parts else self.nbytes))
            for low, high in pairwise([*opens.tolist(), self.nbytes])
        ]
        piece_starts = np.array([at for run in runs for at in run], np.int64)
        # The size of a usual piece.
        self.piece_size = max(self.nbytes // max(piece_starts.size, 1), 1) if parts else piece_size(self.nbytes)
        # The pieces of each part.
        self.parts = [range(*ends) for ends in pairwise(accumulate(map(len, runs), initial=0))] if parts else []
        cuts = np.sort(np.concatenate([starts, piece_starts]), kind="stable")
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]

        segment = np.searchsorted(starts, cuts, side="right") - 1
        self.span: Ints = segments.span[segment]
        self.offset: Ints = cuts - starts[segment] + segments.offset[segment]
        self.length: Ints = np.diff(cuts, append=self.nbytes)
        first = np.searchsorted(cuts, piece_starts)
        self.region: list[int] = region[self.span[first]].tolist()
        self.size: list[int] = np.diff(piece_starts, append=self.nbytes).tolist()
        self.first: Ints = np.append(first, cuts.size)  # Each piece's first fragment, and then their number.
        self._first: list[int] = self.first.tolist()

    def __len__(self) -> int:
        return len(self.size)

    def fragments(self, piece: int) -> slice:
        """Indexes `span`, `offset` and `length`."""
        return slice(self._first[piece], self._first[piece + 1])

    def fragments_of(self, pieces: Sequence[int] | Ints) -> Ints:
        """The same for many pieces at once."""
        return fragments_of(self.first, np.asarray(pieces, np.int64))

    def by_region(self, pieces: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """The same pieces in the same order, cut wherever the region changes."""
        return ((region, list(group)) for region, group in groupby(pieces, self.region.__getitem__))


def indexes(runs: Sequence[slice]) -> tuple[Ints, Ints]:
    """The indexes in all these slices, and how many each slice has."""
    firsts, ends = np.array([(run.start, run.stop) for run in runs], np.int64).reshape(-1, 2).T
    return between(firsts, ends), ends - firsts


def fragments_of(first: Ints, pieces: Ints) -> Ints:
    return between(first[pieces], first[pieces + 1])


def between(firsts: Ints, ends: Ints) -> Ints:
    """The numbers of all these ranges, one range after another."""
    before = running_total(ends - firsts)
    numbers: Ints = np.arange(before[-1]) + np.repeat(firsts - before[:-1], ends - firsts)
    return numbers
