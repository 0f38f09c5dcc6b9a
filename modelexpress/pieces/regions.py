"""Where a store's bytes lie. A region is all of its spans on one device, and `HostMemory` is the simplest."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import xxhash

from modelexpress.pieces.cutting import Pieces
from modelexpress.pieces.fragments import Ints

# The size of a huge page on the host, and the unit in which a GPU maps memory.
LARGE_PAGE = 2 << 20
_CACHED_BYTES = 4 << 20

# Sends, or fills, all of the buffers that it is given.
Wire = Callable[[list[memoryview]], object]


class Device:
    """The host. An accelerator is a subclass."""

    kind, index = "cpu", 0

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    def pci_address(self) -> str:
        return ""

    def active(self) -> contextlib.AbstractContextManager[object]:
        """Makes this the calling thread's device. Every call of a driver or of NIXL belongs inside."""
        return contextlib.nullcontext()


HOST_DEVICE = Device()


@dataclass(frozen=True)
class Spans:
    """Each array has one entry for each span. There are no objects, since a model may hold 100,000 tensors."""

    region: Ints
    address: Ints
    size: Ints


class Channel(Protocol):
    """One thread's way to move a region's pieces through host buffers."""

    def send(self, pieces: Sequence[int], send: Wire) -> None: ...

    def receive(self, pieces: Sequence[int], fill: Wire) -> Iterator[Sequence[int]]:
        """Yields the pieces as they come to be in place, in the groups that are best digested together."""


class Region(Protocol):
    device: Device
    is_staged: bool  # Whether its bytes reach a socket through pinned buffers.
    is_mappable: bool  # Whether another process on this host can map it.

    def channel(self) -> Channel: ...

    def digests(self, runs: Sequence[slice]) -> list[bytes]:
        """One for each run of fragments."""

    def allocations(self) -> list[tuple[int, int]]:
        """The address and size of each range that a NIC must register."""

    def synchronize(self) -> None: ...

    def prepare_to_fill(self) -> None: ...

    def free_scratch(self) -> None: ...

    def release(self) -> None: ...


class HostMemory:
    """Is its own channel, since a socket can use the tensors' memory as it is."""

    device, is_staged, is_mappable = HOST_DEVICE, False, False

    def __init__(self, spans: Spans, pieces: Pieces, region: int) -> None:
        mine = spans.region == region
        self._starts, self._ends = spans.address[mine], spans.address[mine] + spans.size[mine]
        self._pieces = pieces
        # Slicing one window over all the spans is far cheaper than making a buffer for each.
        low, high = int(self._starts.min()), int(self._ends.max())
        self._window = memoryview((ctypes.c_ubyte * (high - low)).from_address(low)).cast("B")
        self._from = spans.address[pieces.span] + pieces.offset - low
        self._to = self._from + pieces.length

    def channel(self) -> Channel:
        return self

    def synchronize(self) -> None:
        """Host writes are complete when their call returns."""

    def prepare_to_fill(self) -> None:
        for address, size in self.allocations():
            ask_for_huge_pages(address, size)

    def free_scratch(self) -> None:
        """A digest on the host needs none."""

    def release(self) -> None:
        self._window = memoryview(b"")

    def allocations(self) -> list[tuple[int, int]]:
        """Whole pages, which is what a NIC registers. Neighbours merge, so a heap of small tensors is one."""
        return merged_ranges(self._starts & -mmap.PAGESIZE, (self._ends + mmap.PAGESIZE - 1) & -mmap.PAGESIZE, gap=1)

    def digests(self, runs: Sequence[slice]) -> list[bytes]:
        digests = []
        for run in runs:
            digest = xxhash.xxh3_128()
            for buffer in self._buffers(run):
                digest.update(buffer)
            digests.append(digest.digest())
        return digests

    def steps(self, pieces: Sequence[int]) -> list[Sequence[int]]:
        """Groups that are small enough to be still in the processor's cache when they are digested."""
        count = max(_CACHED_BYTES // self._pieces.piece_size, 1)
        return [pieces[at : at + count] for at in range(0, len(pieces), count)]

    def send(self, pieces: Sequence[int], send: Wire) -> None:
        for step in self.steps(pieces):
            send([buffer for piece in step for buffer in self._buffers(self._pieces.fragments(piece))])

    def receive(self, pieces: Sequence[int], fill: Wire) -> Iterator[Sequence[int]]:
        for step in self.steps(pieces):
            fill([buffer for piece in step for buffer in self._buffers(self._pieces.fragments(piece))])
            yield step

    def _buffers(self, run: slice) -> list[memoryview]:
        window = self._window
        return [window[a:b] for a, b in zip(self._from[run].tolist(), self._to[run].tolist(), strict=True)]


def ask_for_huge_pages(address: int, size: int) -> None:
    """Filling untouched memory takes a fault for each page, which costs more than the copy unless they are huge."""
    if size >= 2 * LARGE_PAGE:
        start = address & -mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), mmap.MADV_HUGEPAGE)


def merge(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """For ranges sorted by start: where each group of overlapping ones opens, and the group's end."""
    if not starts.size:
        return starts, ends
    opens = np.flatnonzero(np.concatenate([[True], starts[1:] >= np.maximum.accumulate(ends)[:-1]]))
    return opens, np.maximum.reduceat(ends, opens)


def merged_ranges(starts: Ints, ends: Ints, gap: int) -> list[tuple[int, int]]:
    """Address and size of each group of ranges that overlap or lie less than `gap` apart."""
    order = np.argsort(starts)
    opens, group_ends = merge(starts[order], ends[order] + gap)
    first = starts[order][opens]
    return list(zip(first.tolist(), (group_ends - gap - first).tolist(), strict=True))
