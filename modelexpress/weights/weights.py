"""A model's weights as memory: what transports move and what digests cover."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import ArrayLike

from modelexpress.errors import SourceError
from modelexpress.weights.layout import Layout
from modelexpress.weights.manifest import Manifest
from modelexpress.weights.memory import Access, DeviceMemory, HostMemory
from modelexpress.weights.pieces import Pieces
from modelexpress.weights.scalars import Place, Scalar, Scalars
from modelexpress.weights.spans import find_spans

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
        self.spans = find_spans(names, [tensors[name] for name in names])
        self.layout = Layout(facts, names, self.spans.forms, self.spans.views)
        self.pieces = Pieces(self.spans.region, self.spans.size, apart=apart)
        self.regions = [
            (host if device.type == "cpu" else DeviceMemory)(self.spans, self.pieces, region)
            for region, device in enumerate(self.spans.devices)
        ]
        self._scalars = scalars
        self._fragment_digests: dict[int, bytes] = {}
        self.derived = {name: tensors[name] for name in derived}

    @property
    def scalars(self) -> Mapping[Place, Scalar]:
        return self._scalars.copied if self._scalars else {}

    def access(self, *, staged: bool = False) -> Callable[[int], Access]:
        """For one thread: gives the access for a piece. Only a staged one can move device bytes."""
        by_region = [region.access(staged=staged) for region in self.regions]
        region_of = self.pieces.region
        return lambda piece: by_region[region_of[piece]]

    def release(self) -> None:
        """Lets go of the memory now. A thread that is still winding down may hold this object a while longer."""
        for region in self.regions:
            region.release()
        self.spans.storages.clear()
        self.derived, self._scalars = {}, None

    def use_device(self) -> None:
        """A new thread starts on GPU 0, where a native library would make a context that this rank has no use for."""
        for device in [device for device in self.spans.devices if device.type == "cuda"][:1]:
            torch.cuda.set_device(device)

    def synchronize(self) -> None:
        for region in self.regions:
            region.synchronize()

    def take_manifest(self) -> Manifest:
        self.synchronize()
        count = len(self.pieces)
        threads = min(_DIGEST_THREADS, len(os.sched_getaffinity(0)))

        def digest_part(part: int) -> bytes:
            access = self.access()
            pieces = range(count * part // threads, count * (part + 1) // threads)
            return b"".join(access(piece).digest(piece) for piece in pieces)

        with ThreadPoolExecutor(threads) as pool:
            digests = b"".join(pool.map(digest_part, range(threads)))
        return Manifest(self.layout.digest, digests, self.scalars)

    def changed_since(self, manifest: Manifest) -> str:
        """Names the tensors of the first piece that no longer fits `manifest`, or is empty if all do."""
        spans = self.spans
        for name, storage, (_, span, offset) in zip(
            self.layout.names, spans.storages, spans.views.tolist(), strict=True
        ):
            # Resizing a storage moves it, and reading the old address could crash the process.
            if span >= 0 and not 0 <= spans.address[span] + offset - storage.data_ptr() < storage.nbytes():
                return name
        self.synchronize()
        access = self.access()
        for piece in range(len(self.pieces)):
            if access(piece).digest(piece) != manifest[piece]:
                part = self.pieces.fragments(piece)
                noted = [index for index in range(part.start, part.stop) if index in self._fragment_digests]
                changed = (n for n in noted if access(piece).digest(piece, n) != self._fragment_digests[n])
                return self._names([self.pieces.span[n] for n in changed] or self.pieces.span[part])
        return ""

    def note_fragments(self) -> None:
        """Lets `changed_since` tell apart the tensors that share a piece."""
        access = self.access()
        for piece in range(len(self.pieces)):
            part = self.pieces.fragments(piece)
            for index in range(part.start, part.stop) if part.stop - part.start > 1 else ():
                self._fragment_digests[index] = access(piece).digest(piece, index)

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
