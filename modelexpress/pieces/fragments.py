"""Lists of memory ranges, as arrays: a batch may hold thousands."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def addresses(pointers: Iterable[int]) -> Ints:
    """An XPU's pointers have their top bit set. As negative numbers they add up alike, and torch takes them so."""
    return np.fromiter(pointers, np.uint64).view(np.int64)


class Fragments(NamedTuple):
    """Ranges of memory that are read or written as one stream of bytes."""

    address: Ints
    length: Ints

    def starts(self) -> Ints:
        """Where each begins in the stream, and then where the last one ends."""
        return running_total(self.length)

    def chunks(self, nbytes: int) -> Iterator["Fragments"]:
        """The same stream, in parts of `nbytes`. The last may be shorter."""
        starts = self.starts()
        for low in range(0, starts[-1], nbytes):
            first, end = starts.searchsorted(low, side="right") - 1, starts[:-1].searchsorted(low + nbytes)
            edges = starts[first : end + 1].clip(low, low + nbytes)
            yield Fragments(self.address[first:end] + edges[:-1] - starts[first:end], np.diff(edges))

    def where(self, chosen: NDArray[np.bool_] | Ints) -> "Fragments":
        return Fragments(self.address[chosen], self.length[chosen])


def running_total(counts: Ints) -> Ints:
    """Starts at 0, so it is one longer than `counts`."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64, copy=False)
