"""A model's tensors as a store of pieces."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import xxhash

from modelexpress.model.device.accelerator import HOST
from modelexpress.model.memory import DeviceMemory
from modelexpress.model.pinned import where_it_lies
from modelexpress.model.scalars import Scalars
from modelexpress.model.spans import TensorSpans, find_spans
from modelexpress.model.watch import MemoryWatch
from modelexpress.pieces.cutting import Pieces, Segments, piece_size_of_part
from modelexpress.pieces.fragments import addresses
from modelexpress.pieces.layout import Layout
from modelexpress.pieces.manifest import Manifest, Place, Scalar
from modelexpress.pieces.probe import first_unreadable
from modelexpress.pieces.regions import HostMemory, Region
from modelexpress.pieces.store import PieceStore

# Is given the sorted names of the tensors, and their spans.
Divide = Callable[[Sequence[str], TensorSpans], Segments]


class Weights(PieceStore):
    spans: TensorSpans

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        facts: Mapping[str, str],
        scalars: Scalars | None = None,
        derived: frozenset[str] = frozenset(),
        *,
        host: type[HostMemory | DeviceMemory] = HostMemory,
        apart: bool = False,
        divide: Divide | None = None,
    ) -> None:
        """`derived` names the tensors that no state dict holds. `host` is how to reach CPU tensors. With `apart`,
        each tensor is a part that can be pulled from a source which holds nothing else. `divide` makes other parts."""
        names = sorted(tensors)
        self.tensors = [tensors[name] for name in names]
        spans = find_spans(names, self.tensors)
        if set(spans.devices) - {HOST} and not all(map(torch.UntypedStorage.resizable, spans.storages)):
            self.tensors = list(map(where_it_lies, self.tensors))
            spans = find_spans(names, self.tensors)
        if divide:
            pieces = Pieces(spans.region, spans.size, parts := divide(names, spans), piece_size_of_part)
            facts = {**facts, "the parts": xxhash.xxh3_64_hexdigest(np.stack(parts).astype("<i8").tobytes())}
        else:
            pieces = Pieces(spans.region, spans.size, Segments.of_spans(spans.size) if apart else None)
        layout = Layout(facts, names, spans.forms, spans.views)
        super().__init__(layout, spans, pieces, _regions(spans, pieces, host))
        self._scalars = scalars
        self.derived = {name: tensors[name] for name in derived}
        # Whether a tensor that is given other data has moved. An engine does that to tensors that it has repacked.
        self.follows_tensors = False

    def replacing(self, substitutes: Mapping[str, torch.Tensor]) -> "Weights":
        tensors = {**dict(zip(self.layout.names, self.tensors, strict=True)), **substitutes}
        facts = {**self.layout.facts, "the layout of the strided tensors": self.layout.digest}
        return Weights(tensors, facts, self._scalars, frozenset(self.derived))

    def borrowing(self, lender: "Weights", names: Mapping[str, str]) -> "Weights | None":
        """The same layout without the scalars, in which the lender's tensors replace ours that have these names.

        A span stays ours unless all of its tensors can go. Returns None if every span stays.
        """
        theirs = {name: index for index, name in enumerate(lender.layout.names)}
        lent = {index: theirs.get(names[name]) for index, name in enumerate(self.layout.names) if name in names}
        tensors, views = list(self.tensors), self.spans.views
        spans = dataclasses.replace(self.spans, address=self.spans.address.copy(), storages=list(self.spans.storages))
        for span in set(views[list(lent), 1].tolist()) - {-1}:
            members = np.flatnonzero(views[:, 1] == span).tolist()
            other = lent.get(members[0])
            if other is None or any(
                lent.get(index) != other or views[index, 2] or self.spans.form_of(index) != lender.spans.form_of(other)
                for index in members
            ):
                continue
            spans.address[span] = lender.spans.address_of(other)
            for index in members:
                tensors[index], spans.storages[index] = lender.tensors[other], lender.spans.storages[other]
        if np.array_equal(spans.address, self.spans.address):
            return None
        weights = copy.copy(self)
        weights.tensors, weights.spans, weights._scalars = tensors, spans, None
        weights.regions = _regions(spans, self.pieces, HostMemory)
        return weights

    @property
    def scalars(self) -> Mapping[Place, Scalar]:
        return self._scalars.copied if self._scalars else {}

    def release(self) -> None:
        super().release()
        self.spans.storages.clear()
        self.tensors, self.derived, self._scalars = [], {}, None

    def watch(self, on_loss: Callable[[str], None]) -> MemoryWatch:
        return MemoryWatch(self, self.spans.storages, on_loss)

    def moved(self) -> str:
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
        return "" if unreadable is None else self.names_of(on_host[unreadable])

    def scalar_writes(self, manifest: Manifest) -> list[Callable[[], None]]:
        if self._scalars and manifest.count == len(self.pieces):
            return self._scalars.plan(manifest.scalars)
        return super().scalar_writes(manifest)


def store_of(buffers: Mapping[str, torch.Tensor], pieces: Segments) -> PieceStore:
    """Each buffer is a span, and each part of `pieces` is one piece, whatever its size."""
    spans = find_spans(list(buffers), list(buffers.values()))
    cut = Pieces(spans.region, spans.size, pieces, piece_size=lambda nbytes: nbytes)
    return PieceStore(Layout({}, list(buffers), spans.forms, spans.views), spans, cut, _regions(spans, cut, HostMemory))


def _regions(spans: TensorSpans, pieces: Pieces, host: type[HostMemory | DeviceMemory]) -> list[Region]:
    kinds = [host if device.type == "cpu" else DeviceMemory for device in spans.devices]
    return [kind(spans, pieces, region) for region, kind in enumerate(kinds)]
