"""Reads, writes and digests one region: the spans in host memory, or those on one device."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
import xxhash

from modelexpress.model.device.accelerator import Segment, accelerator_for
from modelexpress.model.device.digester import Digester, kernels_for
from modelexpress.model.device.staging import Staging, Wire
from modelexpress.model.spans import Spans, merge
from modelexpress.pieces.cutting import Pieces, indexes
from modelexpress.pieces.fragments import Fragments, Ints

# The size of a huge page on the host, and the unit in which a GPU maps memory.
_LARGE_PAGE = 2 << 20
_CACHED_BYTES = 4 << 20


class Channel(Protocol):
    """One thread's way to move a region's pieces through host buffers."""

    def send(self, pieces: Sequence[int], send: Wire) -> None: ...

    def receive(self, pieces: Sequence[int], fill: Wire) -> Iterator[Sequence[int]]:
        """Yields the pieces as they come to be in place, in the groups that are best digested together."""


def host_buffer(nbytes: int) -> torch.Tensor:
    """Zeros on pages of their own, which share no registration and go straight back to the system when freed."""
    return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


class HostMemory:
    """Is its own channel, since a socket can use the tensors' memory as it is."""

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
        """Filling untouched memory takes a fault for each page, which costs more than the copy unless they are huge."""
        madvise = ctypes.CDLL(None).madvise
        for address, size in self.allocations():
            if size >= 2 * _LARGE_PAGE:
                madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)

    def free_scratch(self) -> None:
        """A digest on the host needs none."""

    def release(self) -> None:
        self._window = memoryview(b"")

    def allocations(self) -> list[tuple[int, int]]:
        """Whole pages, which is what a NIC registers. Neighbours merge, so a heap of small tensors is one."""
        return _ranges(self._starts & -mmap.PAGESIZE, (self._ends + mmap.PAGESIZE - 1) & -mmap.PAGESIZE, gap=1)

    def digests(self, runs: Sequence[slice]) -> list[bytes]:
        """One for each run of fragments."""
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


class DeviceMemory:
    """Works on CPU tensors too, which is how it is tested without a GPU."""

    def __init__(self, spans: Spans, pieces: Pieces, region: int) -> None:
        self.accelerator = accelerator_for(spans.devices[region])
        self.kernels = kernels_for(self.accelerator)
        mine = spans.region == region
        self._starts, self._ends = spans.address[mine], spans.address[mine] + spans.size[mine]
        self._pieces = pieces
        self._all = Fragments(spans.address[pieces.span] + pieces.offset, pieces.length)
        self._digester = Digester(self.accelerator, self.kernels)

    def channel(self) -> Channel:
        staging = Staging(self.accelerator, self.kernels, int((self._ends - self._starts).sum()))
        return _StagedChannel(self, staging)

    def synchronize(self) -> None:
        self.accelerator.synchronize()

    def prepare_to_fill(self) -> None:
        """Work that the engine has queued could still overwrite what we pull."""
        self.synchronize()

    def free_scratch(self) -> None:
        self._digester.free_scratch()

    def release(self) -> None:
        self._all = Fragments(self._all.address[:0], self._all.length[:0])
        self.free_scratch()

    def segments(self) -> tuple[list[Segment], Ints]:
        """The allocator's segments that hold our spans, and for each span its index among them, or -1."""
        segments = sorted(self.accelerator.segments())
        lows = np.array([segment.address for segment in segments], np.int64)
        highs = np.array([segment.address + segment.size for segment in segments] + [0], np.int64)
        home = lows.searchsorted(self._starts, side="right") - 1
        is_inside = self._ends <= highs[home]
        used, renumbered = np.unique(home[is_inside], return_inverse=True)
        home[is_inside], home[~is_inside] = renumbered, -1
        return [segments[index] for index in used], home

    def allocations(self) -> list[tuple[int, int]]:
        """What to register: each segment once and whole, since a NIC's key cannot cover two of them.

        Of an expandable segment only the pages that hold our spans are sure to stay mapped, so those are taken.
        """
        segments, home = self.segments()
        fixed = [(segment.address, segment.size) for segment in segments if not segment.is_expandable]
        in_expandable = np.isin(home, [index for index, segment in enumerate(segments) if segment.is_expandable])
        starts, ends = self._starts[in_expandable], self._ends[in_expandable]
        pages = _ranges(starts & -_LARGE_PAGE, (ends + _LARGE_PAGE - 1) & -_LARGE_PAGE, gap=1)
        return fixed + pages + _ranges(self._starts[home < 0], self._ends[home < 0], gap=0)

    def digests(self, runs: Sequence[slice]) -> list[bytes]:
        chosen, counts = indexes(runs)
        return self._digester.digests(self._all.where(chosen), counts)

    def fragments(self, pieces: Sequence[int]) -> Fragments:
        return self._all.where(self._pieces.fragments_of(pieces))


class _StagedChannel:
    def __init__(self, memory: DeviceMemory, staging: Staging) -> None:
        self._memory, self._staging = memory, staging

    def send(self, pieces: Sequence[int], send: Wire) -> None:
        self._staging.send(self._memory.fragments(pieces), send)

    def receive(self, pieces: Sequence[int], fill: Wire) -> Iterator[Sequence[int]]:
        """All at once, so that one launch digests them."""
        self._staging.receive(self._memory.fragments(pieces), fill)
        yield pieces


def _ranges(starts: Ints, ends: Ints, gap: int) -> list[tuple[int, int]]:
    """Address and size of each group of ranges that overlap or lie less than `gap` apart."""
    order = np.argsort(starts)
    opens, group_ends = merge(starts[order], ends[order] + gap)
    first = starts[order][opens]
    return list(zip(first.tolist(), (group_ends - gap - first).tolist(), strict=True))
