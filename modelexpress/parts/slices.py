"""Blocks of the checkpoint that a part holds as the checkpoint had them. A rank with another tp can use those."""

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from modelexpress import limits
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box
from modelexpress.parts.history import View, Write

# The checkpoint's values can be had back from these.
_WIDENED = {(torch.bfloat16, torch.float32), (torch.float16, torch.float32)}


class Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class HeldSlice(NamedTuple):
    name: str
    box: Box
    dtype: torch.dtype  # As it lies in the part.
    offset: int  # In bytes, from the start of the part.
    stride: tuple[int, ...]  # In elements, for each axis of the box.

    def within(self, box: Box) -> "HeldSlice":
        skipped = sum((new.start - old.start) * step for new, old, step in zip(box, self.box, self.stride, strict=True))
        return self._replace(box=box, offset=self.offset + skipped * self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        """From its first element to the end of its last."""
        return View(self.dtype, 0, boxes.shape_of(self.box), self.stride).end * self.dtype.itemsize


def lasting_copies(writes: Sequence[Write]) -> list[tuple[View, tuple[str, View]]]:
    """The plain copies that no other write comes near: where each went, and what it was of."""
    ordered, kept, reached = sorted(writes, key=lambda write: write.into.offset), [], 0
    if len({write.into.dtype for write in writes}) > 1:
        return []
    for write, after in zip(ordered, [*ordered[1:], None], strict=False):
        is_clear = reached <= write.into.offset and (after is None or write.into.end <= after.into.offset)
        if is_clear and not isinstance(write.value, str):
            kept.append((write.into, write.value))
        reached = max(reached, write.into.end)
    return kept


def held_slice(name: str, form: Form, source: View, into: View, start: int) -> HeldSlice | None:
    """`start` is the byte of the part from which `into` counts. None unless the copy is of one whole block."""
    if source.dtype != form.dtype or (into.dtype != form.dtype and (form.dtype, into.dtype) not in _WIDENED):
        return None
    box, stride, _ = boxes.footprint(form.shape, source.shape, source.stride, source.offset)
    lengths = boxes.shape_of(box)
    in_box = torch.empty(lengths, device="meta").stride()
    steps = dict(zip(zip(source.shape, stride, strict=True), into.stride, strict=True))
    axes = [axis for axis in zip(lengths, in_box, strict=True) if axis[0] != 1]
    if sorted(axes) != sorted(steps) or len(steps) != len(source.shape):
        return None
    held = tuple(steps.get(axis, 0) for axis in zip(lengths, in_box, strict=True))
    return HeldSlice(name, box, into.dtype, start + into.offset * into.dtype.itemsize, held)


def boxes_read(form: Form, views: Iterable[View]) -> list[Box]:
    return boxes.union(
        boxes.footprint(form.shape, view.shape, view.stride, view.offset)[0]
        if view.dtype == form.dtype
        else boxes.whole(form.shape)
        for view in views
        if 0 not in view.shape
    )


def pack(slices: Sequence[HeldSlice]) -> bytes:
    rows = [
        (name, [(side.start, side.stop) for side in box], str(dtype).removeprefix("torch."), offset, stride)
        for name, box, dtype, offset, stride in slices
    ]
    return zlib.compress(json.dumps(rows).encode()) if rows else b""


def unpack(data: bytes) -> list[HeldSlice]:
    rows = json.loads(zlib.decompressobj().decompress(data, limits.MESSAGE_BYTES)) if data else []
    return [
        HeldSlice(name, tuple(range(*side) for side in box), getattr(torch, dtype), offset, tuple(stride))
        for name, box, dtype, offset, stride in rows
    ]
