"""Reads and writes the pieces of one region, in host memory or on a device."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch

from modelexpress.errors import WeightsError
from modelexpress.weights.digest import DeviceDigest, host_digest
from modelexpress.weights.pieces import Pieces
from modelexpress.weights.spans import Ints, Spans, merge

_CU_STREAM_CAPTURE_MODE_RELAXED = 2


class Access(Protocol):
    """One thread's way to a region's bytes. Buffers are good until the next call."""

    def digest(self, piece: int, fragment: int | None = None) -> bytes:
        """Of the piece, or of one of its fragments, numbered as in `Pieces`."""

    def outgoing(self, piece: int) -> list[memoryview]:
        """Host buffers that hold the piece."""

    def incoming(self, piece: int) -> contextlib.AbstractContextManager[list[memoryview]]:
        """Host buffers to fill. The piece holds their content after a clean exit."""


def host_buffer(nbytes: int) -> torch.Tensor:
    """Zeros on pages of their own, which share no registration and go straight back to the system when freed."""
    return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


class HostMemory:
    def __init__(self, spans: Spans, pieces: Pieces, region: int) -> None:
        mine = spans.region == region
        self._starts, self._ends = spans.address[mine], spans.address[mine] + spans.size[mine]
        self._pieces = pieces
        # Slicing one window over all the spans is far cheaper than making a buffer for each.
        low, high = int(self._starts.min()), int(self._ends.max())
        self._window = memoryview((ctypes.c_ubyte * (high - low)).from_address(low)).cast("B")
        self._from = spans.address[pieces.span] + pieces.offset - low
        self._to = self._from + pieces.length

    def access(self, *, staged: bool) -> Access:
        return self

    def synchronize(self) -> None:
        """Host writes are complete when their call returns."""

    def release(self) -> None:
        self._window = memoryview(b"")

    def allocations(self) -> list[tuple[int, int]]:
        """Whole pages, which is what a NIC registers. Neighbours merge, so a heap of small tensors is one."""
        return _ranges(self._starts & -mmap.PAGESIZE, (self._ends + mmap.PAGESIZE - 1) & -mmap.PAGESIZE, gap=1)

    def digest(self, piece: int, fragment: int | None = None) -> bytes:
        return host_digest(self.outgoing(piece, fragment))

    def outgoing(self, piece: int, fragment: int | None = None) -> list[memoryview]:
        part, window = self._pieces.fragments(piece, fragment), self._window
        return [window[a:b] for a, b in zip(self._from[part].tolist(), self._to[part].tolist(), strict=True)]

    def incoming(self, piece: int) -> contextlib.AbstractContextManager[list[memoryview]]:
        return contextlib.nullcontext(self.outgoing(piece))


class DeviceMemory:
    """Touches memory with torch operations only, so it runs on CPU tensors too."""

    def __init__(self, spans: Spans, pieces: Pieces, region: int) -> None:
        self.device = spans.devices[region]
        self.largest = max(size for size, where in zip(pieces.size, pieces.region, strict=True) if where == region)
        self._pieces = pieces
        self._bytes: dict[int, torch.Tensor] = {}
        for storage, span in zip(spans.storages, spans.views[:, 1].tolist(), strict=True):
            if span >= 0 and spans.region[span] == region and span not in self._bytes:
                offset, size = int(spans.address[span]) - storage.data_ptr(), int(spans.size[span])
                if offset >= 0 and offset + size <= storage.nbytes():
                    view = torch.empty(0, dtype=torch.uint8, device=self.device)
                    self._bytes[span] = view.set_(storage, offset, (size,), (1,))
        if len(self._bytes) != np.count_nonzero(spans.region == region):
            raise WeightsError(f"tensors on {self.device} overlap without one storage that holds them all")

    def access(self, *, staged: bool) -> Access:
        return _DeviceAccess(self, staged)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def release(self) -> None:
        self._bytes.clear()

    def allocations(self) -> list[tuple[int, int]]:
        """The allocator's segments that hold our spans. Segments that merely touch stay apart."""
        spans = [(view.data_ptr(), view.data_ptr() + view.numel()) for view in self._bytes.values()]
        starts = np.sort([start for start, _ in spans])
        for segment in torch.cuda.memory_snapshot() if self.device.type == "cuda" else ():
            low, high = segment["address"], segment["address"] + segment["total_size"]
            if segment["device"] == self.device.index and starts.searchsorted(low) < starts.searchsorted(high):
                spans.append((low, high))
        bounds = np.array(spans, np.int64)
        return _ranges(bounds[:, 0], bounds[:, 1], gap=0)

    def fragments(self, piece: int, fragment: int | None = None) -> list[torch.Tensor]:
        pieces, part = self._pieces, self._pieces.fragments(piece, fragment)
        rows = zip(pieces.span[part].tolist(), pieces.offset[part].tolist(), pieces.length[part].tolist(), strict=True)
        return [self._bytes[span][offset : offset + length] for span, offset, length in rows]


class _DeviceAccess:
    """Has its own stream and pinned buffer, so that a source can serve while its engine captures CUDA graphs."""

    def __init__(self, memory: DeviceMemory, staged: bool) -> None:
        self._memory = memory
        cuda = memory.device.type == "cuda"
        self._stream = torch.cuda.Stream(memory.device) if cuda else None
        self._staging = torch.empty(memory.largest * staged, dtype=torch.uint8, device="cpu", pin_memory=cuda)
        self._digest: DeviceDigest | None = None

    def digest(self, piece: int, fragment: int | None = None) -> bytes:
        with self._on_stream():
            self._digest = self._digest or DeviceDigest(self._memory.device, self._memory.largest)
            return self._digest(self._memory.fragments(piece, fragment))

    def outgoing(self, piece: int) -> list[memoryview]:
        pairs, buffer = self._stage(piece)
        with self._on_stream():
            for fragment, staged in pairs:
                staged.copy_(fragment, non_blocking=True)
        return [buffer]

    @contextlib.contextmanager
    def incoming(self, piece: int) -> Iterator[list[memoryview]]:
        pairs, buffer = self._stage(piece)
        yield [buffer]
        with self._on_stream():
            for fragment, staged in pairs:
                fragment.copy_(staged, non_blocking=True)

    def _stage(self, piece: int) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], memoryview]:
        fragments = self._memory.fragments(piece)
        sizes = [fragment.numel() for fragment in fragments]
        staged = self._staging[: sum(sizes)]
        return list(zip(fragments, staged.split(sizes), strict=True)), staged.numpy().data

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        # Inference mode belongs to a thread, and tensors made under it cannot be written outside it.
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            with _relaxed_capture(), torch.cuda.device(self._memory.device), torch.cuda.stream(self._stream):
                yield
                self._stream.synchronize()


@contextlib.contextmanager
def _relaxed_capture() -> Iterator[None]:
    """In the default mode, a synchronize in this thread would break a graph capture in another."""
    exchange, mode = (_cuda_driver().cuThreadExchangeStreamCaptureMode, ctypes.c_int(_CU_STREAM_CAPTURE_MODE_RELAXED))
    if status := exchange(ctypes.byref(mode)):
        raise WeightsError(f"CUDA refused to relax this thread's capture mode (error {status})")
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _cuda_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise WeightsError(f"device memory can be shared only on NVIDIA GPUs: {error}") from None


def _ranges(starts: Ints, ends: Ints, gap: int) -> list[tuple[int, int]]:
    """Address and size of each group of ranges that overlap or lie less than `gap` apart."""
    order = np.argsort(starts)
    opens, group_ends = merge(starts[order], ends[order] + gap)
    first = starts[order][opens]
    return list(zip(first.tolist(), (group_ends - gap - first).tolist(), strict=True))
