"""Copies straight from the GPU memory of another process on this host, over NVLink or PCIe.

UCX can do this too, but it keeps its mappings for the life of the process. A reader would then hold a source's memory
after that source has slept or exited. Here a mapping ends with its link.
"""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from modelexpress.errors import SourceError, TransportError, WeightsError
from modelexpress.model.device.runtime import HANDLE_BYTES, Runtime
from modelexpress.pieces.overlap import Overlap
from modelexpress.pieces.store import PieceStore
from modelexpress.transport.contract import Link
from modelexpress.transport.delays import OwnDelays
from modelexpress.transport.nixl.reach import host_label
from modelexpress.wire import peer_pb2

if TYPE_CHECKING:
    from modelexpress.model.memory import DeviceMemory


def gpu_region(store: PieceStore) -> int | None:
    """The region that IPC would carry: the only one on a GPU."""
    regions = [number for number, region in enumerate(store.regions) if region.is_mappable]
    return regions[0] if len(regions) == 1 else None


def _gpu_memory(store: PieceStore) -> tuple[int, "DeviceMemory", Runtime]:
    if (region := gpu_region(store)) is None:
        raise TransportError("the weights are not on one GPU")
    memory = cast("DeviceMemory", store.regions[region])
    return region, memory, cast(Runtime, memory.accelerator.runtime)


class IpcExporter:
    def __init__(self, store: PieceStore) -> None:
        region, memory, runtime = _gpu_memory(store)
        segments, home = memory.segments()
        if (home < 0).any() or any(segment.is_expandable for segment in segments):
            raise TransportError("IPC cannot map expandable segments, or memory that torch's allocator does not list")
        try:
            with memory.accelerator.active():
                handles = [runtime.export(segment.address) for segment in segments]
        except WeightsError as error:
            raise TransportError(f"IPC cannot map this memory, as is usual in sleep mode ({error})") from None
        bases = np.array([segment.address for segment in segments], np.int64)
        offsets = store.spans.address[store.spans.region == region] - bases[home]
        self._offer = peer_pb2.IpcOffer(
            host=host_label(),
            handles=handles,
            sizes=[segment.size for segment in segments],
            places=np.stack([home, offsets], axis=1).astype("<i8").tobytes(),
        )

    def admit(self, grant: peer_pb2.Grant) -> contextlib.AbstractContextManager[object]:
        grant.ipc.CopyFrom(self._offer)
        return contextlib.nullcontext()

    def close(self) -> None:
        """A handle needs no release. Readers have unmapped the memory by the time that their leases end."""


class IpcLink:
    transport = "ipc"
    lanes = 2  # One copies while the other verifies.

    def __init__(
        self,
        store: PieceStore,
        offer: peer_pb2.IpcOffer,
        overlap: Overlap | None,
        delays: OwnDelays,
        dial: Callable[[], Link],
    ) -> None:
        """`dial` opens the link for the few tensors that a GPU model keeps on the host."""
        self._region, self._memory, self._runtime = _gpu_memory(store)
        self._store, self._is_aborted = store, False
        accelerator, overlap = self._memory.accelerator, overlap or Overlap.whole(store)
        sizes, (span, offset) = overlap.placement.size, overlap.places(store.pieces)
        ours = store.pieces.fragments_of(overlap.ours)
        on_gpu = overlap.placement.is_staged(np.arange(sizes.size))
        if not on_gpu[span[ours[store.spans.region[store.pieces.span[ours]] == self._region]]].all():
            raise SourceError("it keeps on the host what we keep on the GPU")
        home, offsets = _places(offer, sizes[on_gpu])
        self._copiers = [self._memory.copier() for _ in range(self.lanes)]
        self._mapped: list[int] = []
        try:
            with delays.setting_up(), accelerator.active():
                for handle in offer.handles:
                    self._mapped.append(self._runtime.map(handle))
            self._for_host = dial() if len(store.regions) > 1 else None
        except (WeightsError, SourceError) as error:
            self._unmap()
            raise SourceError(str(error)) from None
        addresses = np.zeros_like(sizes)
        addresses[on_gpu] = np.array(self._mapped, np.int64)[home] + offsets
        self._theirs = addresses[span] + offset  # For each of our fragments.

    def read(self, lane: int, pieces: Sequence[int]) -> Generator[Sequence[int], None, None]:
        cut, device, copier = self._store.pieces, self._memory.accelerator.device, self._copiers[lane]
        for region, group in cut.by_region(pieces):
            if self._is_aborted:
                raise SourceError("reading over IPC was stopped")
            if self._for_host and region != self._region:
                yield from self._for_host.read(lane, group)
                continue
            chosen = cut.fragments_of(group)
            ours = self._store.spans.address[cut.span[chosen]] + cut.offset[chosen]
            try:
                copier.start(ours, device, self._theirs[chosen], device, cut.length[chosen])
                copier.wait()
            except RuntimeError as error:
                raise SourceError(f"copying over IPC failed: {error}") from None
            yield group

    def abort(self) -> None:
        self._is_aborted = True
        if self._for_host:
            self._for_host.abort()

    def close(self) -> None:
        if self._for_host:
            self._for_host.close()
        for copier in self._copiers:
            with contextlib.suppress(RuntimeError):  # A copy that has failed has also ended.
                copier.wait()
        self._unmap()

    def _unmap(self) -> None:
        with self._memory.accelerator.active():
            while self._mapped:
                with contextlib.suppress(WeightsError):  # The other mappings must still end.
                    self._runtime.unmap(self._mapped.pop())


def _places(offer: peer_pb2.IpcOffer, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each span's allocation and offset. They are checked, since a copy from a bad address ends the GPU's context."""
    has_handles = len(offer.handles) == len(offer.sizes) and all(len(h) == HANDLE_BYTES for h in offer.handles)
    if has_handles and len(offer.places) == 16 * len(sizes):
        home, offsets = np.frombuffer(offer.places, "<i8").reshape(-1, 2).T
        if ((home >= 0) & (home < len(offer.sizes)) & (offsets >= 0)).all():
            room = np.array(offer.sizes, np.uint64).clip(max=1 << 62).astype(np.int64)[home] - sizes
            if (offsets <= room).all():
                return home, offsets
    raise SourceError("its IPC offer does not fit its layout")
