"""What transports read and write, and what digests cover: a model's weights, or any buffer."""

import itertools
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from modelexpress.errors import SourceError
from modelexpress.pieces.cutting import Pieces
from modelexpress.pieces.layout import Layout
from modelexpress.pieces.manifest import Manifest, Place, Scalar
from modelexpress.pieces.regions import HOST_DEVICE, Device, HostMemory, Region, Spans
from modelexpress.wire import peer_pb2

_DIGEST_THREADS = 4


class Watch(Protocol):
    def is_intact(self) -> bool: ...

    def close(self) -> None: ...


class PieceStore:
    def __init__(self, layout: Layout, spans: Spans, pieces: Pieces, regions: Sequence[Region]) -> None:
        self.layout, self.spans, self.pieces, self.regions = layout, spans, pieces, regions
        self._fragment_digests: dict[int, bytes] = {}

    @property
    def scalars(self) -> Mapping[Place, Scalar]:
        return {}

    @property
    def device(self) -> Device:
        """The accelerator that holds these bytes, or the host if none does."""
        return next((region.device for region in self.regions if not region.device.is_host), HOST_DEVICE)

    def moved(self) -> str:
        """Names a tensor whose memory is no longer where it was, and could crash whoever reads it there."""
        return ""

    def watch(self, on_loss: Callable[[str], None]) -> Watch | None:
        """Returns None if the store owns its memory, so that nobody else can free it."""
        return None

    def file_offer(self) -> peer_pb2.FileOffer | None:
        """For each new reader: the file that has the pieces, if one does."""
        return None

    def release(self) -> None:
        """Lets go of the memory now. A thread that is still winding down may hold this object a while longer."""
        for region in self.regions:
            region.release()

    def digests(self, pieces: Sequence[int]) -> list[bytes]:
        """Any thread may ask. On a device this leaves scratch memory behind, until `free_scratch`."""
        return [
            digest
            for region, group in self.pieces.by_region(pieces)
            for digest in self.regions[region].digests([self.pieces.fragments(piece) for piece in group])
        ]

    def prepare_to_fill(self) -> None:
        for region in self.regions:
            region.prepare_to_fill()

    def free_scratch(self) -> None:
        for region in self.regions:
            region.free_scratch()

    def synchronize(self) -> None:
        for region in self.regions:
            region.synchronize()

    def take_manifest(self) -> Manifest:
        return Manifest(self.layout.digest, b"".join(self._all_digests()), self.scalars)

    def _all_digests(self) -> list[bytes]:
        return self.digest_runs([self.pieces.fragments(piece) for piece in range(len(self.pieces))])

    def digest_runs(self, runs: Sequence[slice]) -> list[bytes]:
        """Each run is some fragments of one piece.

        Other threads do the work even for a device, since an engine in sleep mode gives the loading thread's
        allocations to its own allocator, from which our scratch memory would not come back.
        """
        self.synchronize()
        threads = min(_DIGEST_THREADS, len(os.sched_getaffinity(0)))
        region_of = self.spans.region[self.pieces.span[[run.start for run in runs]]].tolist()
        with ThreadPoolExecutor(threads) as pool:
            jobs = []
            for region, group in itertools.groupby(range(len(runs)), region_of.__getitem__):
                memory, ours = self.regions[region], [runs[index] for index in group]
                step = len(ours) if memory.is_staged else -(-len(ours) // threads)
                jobs += [pool.submit(memory.digests, ours[at : at + step]) for at in range(0, len(ours), step)]
        self.free_scratch()
        return [digest for job in jobs for digest in job.result()]

    def changed_since(self, manifest: Manifest) -> str:
        """Names the tensors of the first piece that no longer fits `manifest`, or is empty if all do."""
        if moved := self.moved():
            return moved
        for piece, digest in enumerate(self._all_digests()):
            if digest != manifest[piece] and any(manifest[piece]):  # Zeros stand for a piece that is not on offer.
                run = self.pieces.fragments(piece)
                noted = [index for index in range(run.start, run.stop) if index in self._fragment_digests]
                changed = [n for n, now in self.digest_fragments(noted).items() if now != self._fragment_digests[n]]
                return self.names_of(self.pieces.span[changed or run])
        return ""

    def note_fragments(self) -> None:
        """Lets `changed_since` tell apart the tensors that share a piece."""
        runs = [self.pieces.fragments(piece) for piece in range(len(self.pieces))]
        shared = [index for run in runs if run.stop - run.start > 1 for index in range(run.start, run.stop)]
        self._fragment_digests = self.digest_fragments(shared)

    def digest_fragments(self, fragments: Sequence[int]) -> dict[int, bytes]:
        return dict(zip(fragments, self.digest_runs([slice(n, n + 1) for n in fragments]), strict=True))

    def names_in(self, piece: int) -> str:
        return self.names_of(self.pieces.span[self.pieces.fragments(piece)])

    def names_of(self, spans: ArrayLike) -> str:
        inside = np.isin(self.layout.views[:, 1], spans)
        names = [self.layout.names[index] for index in np.flatnonzero(inside)]
        return names[0] if len(names) == 1 else f"one of the {len(names)} tensors from {names[0]} to {names[-1]}"

    def scalar_writes(self, manifest: Manifest) -> list[Callable[[], None]]:
        """What to run once the pieces are in place. Raises if `manifest` cannot be for this store."""
        if manifest.count != len(self.pieces) or manifest.scalars:
            raise SourceError("its manifest does not fit its layout")
        return []


class BufferStore(PieceStore):
    """One run of bytes. It has pages of its own, which go straight back to the system when it is freed."""

    def __init__(self, name: str, nbytes: int) -> None:
        self.buffer = memoryview(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE))
        spans = Spans(*np.array([[0], [np.frombuffer(self.buffer, np.uint8).ctypes.data], [nbytes]], np.int64))
        layout = Layout({}, [name], [f"{nbytes} bytes"], np.zeros((1, 3), np.int64))
        pieces = Pieces(spans.region, spans.size)
        super().__init__(layout, spans, pieces, [HostMemory(spans, pieces, 0)])
