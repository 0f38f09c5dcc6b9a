"""Puts tensors of the checkpoint together again, from the slices that peers hold and else from storage.

Only the blocks that this rank will read are filled. One window of them is pulled while the model loads the last.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np
import torch

from modelexpress.errors import LoadError
from modelexpress.load.family.files import Files
from modelexpress.load.family.supply import Sources
from modelexpress.model.memory import host_buffer
from modelexpress.model.weights import store_of
from modelexpress.parts import boxes, slices
from modelexpress.parts.boxes import Box
from modelexpress.parts.cover import Supplier
from modelexpress.parts.description import Description, forms_of
from modelexpress.parts.history import View
from modelexpress.parts.slices import HeldSlice
from modelexpress.pieces.cutting import Segments, fragments_of
from modelexpress.pieces.fragments import Ints, running_total
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.store import PieceStore
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.threads import DaemonExecutor

_WINDOW_BYTES = 512 << 20


class _Held(NamedTuple):
    """A part of a source's."""

    supplier: Supplier
    number: int

    @property
    def signature(self) -> bytes:
        return self.supplier.signatures[self.number]

    def piece_starts(self) -> Ints:
        """Where each of its pieces begins in the part, and then where the last one ends."""
        placement, first = self.supplier.placement, self.supplier.first
        fragments = placement.first[first[self.number] : first[self.number + 1] + 1]
        starts: Ints = running_total(placement.length[fragments[0] : fragments[-1]])[fragments - fragments[0]]
        return starts


class _Take(NamedTuple):
    part: _Held
    block: HeldSlice
    pieces: range  # Those of the part that the block lies in.
    start: int  # The block's offset in the first of them.
    nbytes: int  # Of those pieces.


class Plan:
    def __init__(self, description: Description, names: Collection[str], suppliers: Sequence[Supplier]) -> None:
        """`names` are the checkpoint's tensors that need their real values."""
        self.forms = {name: form for name, form in forms_of(description.outline).items() if name in names}
        self.from_peers: defaultdict[str, list[_Take]] = defaultdict(list)
        self.from_storage = {
            name: slices.boxes_read(form, description.reads[name]) for name, form in self.forms.items()
        }
        parts = {part.signature: part for h in suppliers for part in (_Held(h, n) for n in range(len(h.parts)))}
        for signature, part in parts.items():
            for held in slices.unpack(part.supplier.parts[part.number].slices) if signature else ():
                self._take(part, held)
        self.from_storage = {name: rest for name, rest in self.from_storage.items() if rest}
        self.storage_bytes = sum(
            boxes.volume(box) * self.forms[name].dtype.itemsize
            for name, rest in self.from_storage.items()
            for box in rest
        )

    def _take(self, part: _Held, held: HeldSlice) -> None:
        lacking = self.from_storage.get(held.name, [])
        for block in [held.within(box) for ours in lacking if (box := boxes.overlap(ours, held.box)) is not None]:
            starts = part.piece_starts()
            first = int(starts.searchsorted(block.offset, side="right")) - 1
            end = int(starts.searchsorted(block.offset + block.nbytes))
            take = _Take(part, block, range(first, end), block.offset - starts[first], starts[end] - starts[first])
            self.from_peers[held.name].append(take)
            self.from_storage[held.name] = boxes.without(self.from_storage[held.name], block.box)


# A source's piece: the signature of its part, and its number in that part.
Piece = tuple[bytes, int]


class Window:
    """Memory for some of the sources' pieces, cut as they are and on the same kind of device."""

    def __init__(self, takes: Sequence[_Take], device: torch.device) -> None:
        parts = {take.part.signature: take.part for take in takes}
        wanted = {(take.part.signature, piece) for take in takes for piece in take.pieces}
        lengths, is_staged = {}, {}
        for signature, piece in wanted:
            supplier, index = parts[signature]
            fragments = fragments_of(supplier.placement.first, supplier.first[index : index + 1] + piece)
            lengths[signature, piece] = supplier.placement.length[fragments]
            is_staged[signature] = bool(supplier.placement.is_staged(supplier.placement.span[fragments[:1]])[0])
        on_device = {signature: staged and device.type != "cpu" for signature, staged in is_staged.items()}
        self.pieces: list[Piece] = sorted(wanted, key=lambda piece: (on_device[piece[0]], piece))
        self._places: dict[Piece, tuple[bool, int]] = {}
        sizes, rows = Counter[bool](), []
        for number, (signature, piece) in enumerate(self.pieces):
            kind = on_device[signature]
            self._places[signature, piece] = kind, sizes[kind]
            for length in lengths[signature, piece].tolist():
                rows.append((len(sizes.keys() | {kind}) - 1, sizes[kind], length, number))
                sizes[kind] += length
        self._buffers = {
            kind: torch.empty(size, dtype=torch.uint8, device=device) if kind else host_buffer(size)
            for kind, size in sizes.items()
        }
        named = {f"window {number} of slices": buffer for number, buffer in enumerate(self._buffers.values())}
        self.store: PieceStore = store_of(named, Segments(*np.array(rows, np.int64).T))

    def sources(self, suppliers: Sequence[Supplier]) -> Sources:
        by_signature = defaultdict(list)
        for ours, (signature, piece) in enumerate(self.pieces):
            by_signature[signature].append((ours, piece))
        digests: dict[int, bytes] = {}
        numbers: defaultdict[Supplier, dict[int, int]] = defaultdict(dict)
        for supplier in suppliers:
            for index, signature in enumerate(supplier.signatures):
                for ours, piece in by_signature.get(signature, ()):
                    digest = supplier.digests[index][piece * DIGEST_BYTES : (piece + 1) * DIGEST_BYTES]
                    if digest and digests.setdefault(ours, digest) == digest:
                        numbers[supplier][ours] = int(supplier.first[index]) + piece
        if len(digests) < len(self.pieces):
            return None
        manifest = Manifest(self.store.layout.digest, b"".join(digests[ours] for ours in range(len(self.pieces))), {})
        return manifest, {
            supplier: supplier.overlap(list(found), list(found.values())) for supplier, found in numbers.items()
        }

    def block(self, take: _Take) -> torch.Tensor:
        kind, start = self._places[take.part.signature, take.pieces.start]
        held, start = take.block, start + int(take.start)
        data = self._buffers[kind][start : start + held.nbytes]
        data = data.clone() if start % held.dtype.itemsize else data
        return data.view(held.dtype).as_strided(boxes.shape_of(held.box), held.stride)


class Values:
    """Is the `value_of` of a feed. It never raises, since other ranks would wait for this one in a collective."""

    def __init__(self, plan: Plan, files: Files | None, device: torch.device, fill: Callable[[Window], None]) -> None:
        self._plan, self._files, self._device, self._fill = plan, files, device, fill
        self._batches = self._cut_into_batches()
        self._ready: dict[str, torch.Tensor] = {}
        self._next: Future[dict[str, torch.Tensor]] = DaemonExecutor().submit(self._assemble, next(self._batches, []))
        self._given: set[str] = set()

    def __call__(self, name: str) -> torch.Tensor | None:
        if name in self._plan.forms and not self._ready and not self._next.exception():
            self._ready = self._next.result()
            self._next = DaemonExecutor().submit(self._assemble, next(self._batches, []))
        if name in self._ready:
            self._given.add(name)
        return self._ready.pop(name, None)

    def close(self) -> None:
        wait([self._next])
        self._ready.clear()

    def require_all_given(self, reads: Mapping[str, set[View]], planned: Mapping[str, set[View]]) -> None:
        self._next.result()
        for name in self._plan.forms:
            if name not in self._given or not reads.get(name, set()) <= planned[name]:
                raise LoadError(f"the model read {name} otherwise than it did with placeholders", kind="layout")

    def _cut_into_batches(self) -> Iterator[list[str]]:
        batch, nbytes = [], 0
        for name, form in self._plan.forms.items():
            batch.append(name)
            whole = boxes.volume(boxes.whole(form.shape)) * form.dtype.itemsize
            nbytes += max(whole, sum(take.nbytes for take in self._plan.from_peers.get(name, ())))
            if nbytes >= _WINDOW_BYTES:
                yield batch
                batch, nbytes = [], 0
        yield batch

    def _assemble(self, names: list[str]) -> dict[str, torch.Tensor]:
        plan, tensors = self._plan, {}
        takes = [take for name in names for take in plan.from_peers.get(name, ())]
        window = Window(takes, self._device) if takes else None
        if window:
            self._fill(window)
        for name in names:
            dtype, shape = plan.forms[name]
            tensors[name] = tensor = torch.empty(shape, dtype=dtype, device="cpu")
            blocks: list[tuple[Box, torch.Tensor]] = []
            if window:
                blocks += [(take.block.box, window.block(take)) for take in plan.from_peers.get(name, ())]
            if self._files:
                blocks += [(box, self._files.block(name, box)) for box in plan.from_storage.get(name, ())]
            for box, block in blocks:
                tensor[boxes.within(box, boxes.whole(shape))].copy_(block)
        if window:
            window.store.release()
        return tensors
