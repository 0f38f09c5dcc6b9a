"""Reads, writes and digests the spans that lie on one device."""

import mmap
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from modelexpress.model.device.accelerator import Segment, accelerator_for
from modelexpress.model.device.copier import Copier
from modelexpress.model.device.digester import Digester, kernels_for
from modelexpress.model.device.staging import Staging
from modelexpress.model.spans import TensorSpans
from modelexpress.pieces.cutting import Pieces, indexes
from modelexpress.pieces.fragments import Fragments, Ints
from modelexpress.pieces.regions import LARGE_PAGE, Channel, Device, Wire, merged_ranges


def host_buffer(nbytes: int) -> torch.Tensor:
    """Zeros on pages of their own, which share no registration and go straight back to the system when freed."""
    return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


class DeviceMemory:
    """Works on CPU tensors too, which is how it is tested without a GPU."""

    is_staged = True

    def __init__(self, spans: TensorSpans, pieces: Pieces, region: int) -> None:
        self.accelerator = accelerator_for(spans.devices[region])
        self.device: Device = self.accelerator
        self.is_mappable = self.accelerator.runtime is not None
        self.kernels = kernels_for(self.accelerator)
        mine = spans.region == region
        self._starts, self._ends = spans.address[mine], spans.address[mine] + spans.size[mine]
        self._pieces = pieces
        self._all = Fragments(spans.address[pieces.span] + pieces.offset, pieces.length)
        self._digester = Digester(self.accelerator, self.kernels)

    def channel(self) -> Channel:
        staging = Staging(self.accelerator, self.kernels, int((self._ends - self._starts).sum()))
        return _StagedChannel(self, staging)

    def copier(self) -> Copier:
        return Copier(self.accelerator.stream(), self.kernels)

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
        pages = merged_ranges(starts & -LARGE_PAGE, (ends + LARGE_PAGE - 1) & -LARGE_PAGE, gap=1)
        return fixed + pages + merged_ranges(self._starts[home < 0], self._ends[home < 0], gap=0)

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
