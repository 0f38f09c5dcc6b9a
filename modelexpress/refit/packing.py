"""How a trainer and a reader both lay slices out in a bundle, and describe them."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import xxhash
from google.protobuf.message import Message

from modelexpress import limits
from modelexpress.errors import SourceError
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box
from modelexpress.refit.slices import OwnedSlice
from modelexpress.wire import refit_pb2

_ALIGNMENT = 16

Cut = tuple[int, Box]  # An index into a trainer's slices, and a block of that slice.


def digest(content: Message | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content if isinstance(content, bytes) else content.SerializeToString())


def _sizes(slices: Sequence[OwnedSlice], cuts: Iterable[Cut]) -> list[int]:
    return [boxes.volume(box) * slices[index].dtype.itemsize for index, box in cuts]


def bundle_bytes(slices: Sequence[OwnedSlice], cuts: Iterable[Cut]) -> int:
    return sum(size + -size % _ALIGNMENT for size in _sizes(slices, cuts))


def views(bundle: torch.Tensor, slices: Sequence[OwnedSlice], cuts: Sequence[Cut]) -> Iterator[torch.Tensor]:
    start = 0
    for (index, box), size in zip(cuts, _sizes(slices, cuts), strict=True):
        yield bundle[start : start + size].view(slices[index].dtype).view(boxes.shape_of(box))
        start += size + -size % _ALIGNMENT


def cuts_to_wire(cuts: Iterable[Cut]) -> refit_pb2.Cuts:
    return refit_pb2.Cuts(cuts=[refit_pb2.Cuts.Cut(owned=index, box=boxes.to_wire(box)) for index, box in cuts])


def inventory_to_wire(slices: Iterable[OwnedSlice]) -> refit_pb2.Inventory:
    inventory = refit_pb2.Inventory()
    for name, dtype, shape, box in slices:
        inventory.slices.add(name=name, dtype=str(dtype).removeprefix("torch."), shape=shape, box=boxes.to_wire(box))
    return inventory


def inventory_from_wire(inventory: refit_pb2.Inventory) -> list[OwnedSlice]:
    limits.check("its number of slices", len(inventory.slices), limits.TENSORS, SourceError)
    slices = []
    for entry in inventory.slices:
        dtype, box = vars(torch).get(entry.dtype), boxes.from_wire(entry.box)
        if not isinstance(dtype, torch.dtype):
            raise SourceError(f"{entry.name[:200]!r} has the dtype {entry.dtype[:40]!r}, which this torch lacks")
        if not boxes.contains(boxes.whole(entry.shape), box) or max(entry.shape, default=0) >= 1 << 48:
            raise SourceError(f"its slice of {entry.name[:200]!r} does not fit the tensor's shape")
        slices.append(OwnedSlice(entry.name, dtype, tuple(entry.shape), box))
    return slices
