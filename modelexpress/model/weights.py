"""A model's weights as memory: what transports move and what digests cover."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import ArrayLike

from modelexpress.errors import SourceError
from modelexpress.model.device.accelerator import HOST
from modelexpress.model.memory import DeviceMemory, HostMemory
from modelexpress.model.scalars import Scalars
from modelexpress.model.spans import find_spans
from modelexpress.pieces.cutting import Pieces
from modelexpress.pieces.fragments import addresses
from modelexpress.pieces.layout import Layout
from modelexpress.pieces.manifest import Manifest, Place, Scalar
from modelexpress.pieces.probe import first_unreadable

_DIGEST_THREADS = 4


class Weights:
    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        facts: Mapping[str, str],
        scalars: Scalars | None = None,
        derived: frozenset[str] = frozenset(),
        *,
        host: type[HostMemory | DeviceMemory] = HostMemory,
        apart: bool = False,
    ) -> None:
        """`derived` names the tensors that no state dict holds. `host` is how to reach CPU tensors. With `apart`,
        each tensor is a part that can be pulled from a source which holds nothing else."""
        names = sorted(tensors)
        self.tensors = [tensors[name] for name in names]
        self.spans = find_spans(names, self.tensors)
        self.layout = Layout(facts, names, self.spans.forms, self.spans.views)
        self.pieces = Pieces(self.spans.region, self.spans.size, apart=apart)
        self.regions = [
            (host if device.type == "cpu" else DeviceMemory)(self.spans, self.pieces, region)
            for region, device in enumerate(self.spans.devices)
        ]
        self._scalars = scalars
        self._fragment_digests: dict[int, bytes] = {}
        self.derived = {name: tensors[name] for name in derived}
        # Whether a tensor that is given other data has moved. An engine does that to tensors that it has repacked.
        self.follows_tensors = False

    def replacing(self, substitutes: Mapping[str, torch.Tensor]) -> "Weights":
        tensors = {**dict(zip(self.layout.names, self.tensors, strict=True)), **substitutes}
        facts = {**self.layout.facts, "the layout of the strided tensors": self.layout.digest}
        return Weights(tensors, facts, self._scalars, frozenset(self.derived))

    @property
    def scalars(self) -> Mapping[Place, Scalar]:
        return self._scalars.copied if self._scalars else {}

    @property
    def device(self) -> torch.device:
        """The accelerator that holds these weights, or the host if none does."""
        return next((device for device in self.spans.devices if device != HOST), HOST)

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

    def release(self) -> None:
        """Lets go of the memory now. A thread that is still winding down may hold this object a while longer."""
        for region in self.regions:
            region.release()
        self.spans.storages.clear()
        self.tensors, self.derived, self._scalars = [], {}, None

    def synchronize(self) -> None:
        for region in self.regions:
            region.synchronize()

    def take_manifest(self) -> Manifest:
        return Manifest(self.layout.digest, b"".join(self._all_digests()), self.scalars)

    def _all_digests(self) -> list[bytes]:
        return self._digest_runs([self.pieces.fragments(piece) for piece in range(len(self.pieces))])

    def _digest_runs(self, runs: Sequence[slice]) -> list[bytes]:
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
                step = len(ours) if isinstance(memory, DeviceMemory) else -(-len(ours) // threads)
                jobs += [pool.submit(memory.digests, ours[at : at + step]) for at in range(0, len(ours), step)]
        self.free_scratch()
        return [digest for job in jobs for digest in job.result()]

    def changed_since(self, manifest: Manifest) -> str:
        """Names the tensors of the first piece that no longer fits `manifest`, or is empty if all do."""
        if moved := self.moved():
            return moved
        for piece, digest in enumerate(self._all_digests()):
            if digest != manifest[piece]:
                run = self.pieces.fragments(piece)
                noted = [index for index in range(run.start, run.stop) if index in self._fragment_digests]
                changed = [n for n, now in self._digest_fragments(noted).items() if now != self._fragment_digests[n]]
                return self._names(self.pieces.span[changed or run])
        return ""

    def moved(self) -> str:
        """Names a tensor whose memory is no longer where it was, and could crash whoever reads it there."""
        spans, tensors, storages = self.spans, self.tensors, list(self.spans.storages)
        if not len(tensors) == len(storages) == len(self.layout.names):
            return "memory that was released"
        filled = np.flatnonzero(spans.views[:, 1] >= 0)
        start = spans.address[spans.views[filled, 1]] + spans.views[filled, 2]
        if self.follows_tensors:
            is_gone = addresses(map(torch.Tensor.data_ptr, tensors))[filled] != start
        else:
            low = addresses(map(torch.UntypedStorage.data_ptr, storages))[filled]
            size = np.fromiter(map(torch.UntypedStorage.nbytes, storages), np.int64)[filled]
            is_gone = (start < low) | (start >= low + size)
        if is_gone.any():
            return self.layout.names[int(filled[is_gone.argmax()])]
        # Memory that torch only borrows can be unmapped, and a mapped file cut short, without a word to its tensors.
        on_host = np.flatnonzero(spans.region == (spans.devices.index(HOST) if HOST in spans.devices else -1))
        unreadable = first_unreadable(spans.address[on_host] + spans.size[on_host] - 1)
        return "" if unreadable is None else self._names(on_host[unreadable])

    def note_fragments(self) -> None:
        """Lets `changed_since` tell apart the tensors that share a piece."""
        runs = [self.pieces.fragments(piece) for piece in range(len(self.pieces))]
        shared = [index for run in runs if run.stop - run.start > 1 for index in range(run.start, run.stop)]
        self._fragment_digests = self._digest_fragments(shared)

    def _digest_fragments(self, fragments: Sequence[int]) -> dict[int, bytes]:
        return dict(zip(fragments, self._digest_runs([slice(n, n + 1) for n in fragments]), strict=True))

    def names_in(self, piece: int) -> str:
        return self._names(self.pieces.span[self.pieces.fragments(piece)])

    def _names(self, spans: ArrayLike) -> str:
        inside = np.isin(self.spans.views[:, 1], spans)
        names = [self.layout.names[index] for index in np.flatnonzero(inside)]
        return names[0] if len(names) == 1 else f"one of the {len(names)} tensors from {names[0]} to {names[-1]}"

    def scalar_writes(self, manifest: Manifest) -> list[Callable[[], None]]:
        """What to run once the pieces are in place. Raises if `manifest` cannot be for these weights."""
        if manifest.count != len(self.pieces) or (manifest.scalars and not self._scalars):
            raise SourceError("its manifest does not fit its layout")
        return self._scalars.plan(manifest.scalars) if self._scalars else []
