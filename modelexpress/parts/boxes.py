"""Rectangular blocks of a tensor."""

import math
from collections.abc import Iterable, Sequence

from modelexpress.wire import refit_pb2

# The indexes along each dimension. A scalar's is ().
Box = tuple[range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """Indexes `box` in a tensor that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def overlap(first: Box, second: Box) -> Box | None:
    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return common if all(common) else None


def contains(outer: Box, box: Box) -> bool:
    return len(box) == len(outer) and all(
        b.start <= a.start <= a.stop <= b.stop for a, b in zip(box, outer, strict=True)
    )


def without(boxes: Iterable[Box], hole: Box) -> list[Box]:
    rest = []
    for box in boxes:
        if (common := overlap(box, hole)) is None:
            rest.append(box)
            continue
        for axis, (ours, cut) in enumerate(zip(box, common, strict=True)):
            sides = range(ours.start, cut.start), range(cut.stop, ours.stop)
            rest += [(*common[:axis], side, *box[axis + 1 :]) for side in sides if side]
    return rest


def union(boxes: Iterable[Box]) -> list[Box]:
    """Disjoint boxes that cover the same elements, with neighbours joined."""
    kept: list[Box] = []
    for box in dict.fromkeys(filter(volume, boxes)):
        fresh = [box]
        for other in kept:
            fresh = without(fresh, other)
        while fresh:
            part = fresh.pop()
            for other in kept:
                if joined := _joined(part, other):
                    kept.remove(other)
                    fresh.append(joined)
                    break
            else:
                kept.append(part)
    return kept


def _joined(first: Box, second: Box) -> Box | None:
    axes = [axis for axis in range(len(first)) if first[axis] != second[axis]]
    if len(axes) != 1:
        return None
    low, high = sorted((first[axes[0]], second[axes[0]]), key=lambda side: side.start)
    joined = (*first[: axes[0]], range(low.start, high.stop), *first[axes[0] + 1 :])
    return joined if low.stop == high.start else None


def footprint(
    shape: Sequence[int], size: Sequence[int], stride: Sequence[int], offset: int
) -> tuple[Box, tuple[int, ...], int]:
    """For a view of a contiguous tensor of `shape`, with at least one element: a box around it, and the view's
    stride and offset in a contiguous copy of that box."""
    steps = _steps(shape)

    def digits(distance: int) -> list[int]:
        return [
            distance // step % (length if axis else distance + 1)
            for axis, (step, length) in enumerate(zip(steps, shape, strict=True))
        ]

    first, moves = digits(offset), [digits(step if count > 1 else 0) for count, step in zip(size, stride, strict=True)]
    last = [
        at + sum((n - 1) * move[axis] for n, move in zip(size, moves, strict=True)) for axis, at in enumerate(first)
    ]
    if all(end < length for end, length in zip(last, shape, strict=True)):
        box = tuple(range(start, end + 1) for start, end in zip(first, last, strict=True))
        inner = _steps(shape_of(box))
        return box, tuple(sum(a * b for a, b in zip(move, inner, strict=True)) for move in moves), 0
    # The view runs across the ends of rows, as one of a reshaped tensor may, so it takes them whole.
    end = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    return (range(first[0], end // steps[0] + 1), *whole(shape[1:])), tuple(stride), offset % steps[0]


def _steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def text(box: Box) -> str:
    return f"[{', '.join(f'{side.start}:{side.stop}' for side in box)}]"


def to_wire(box: Box) -> refit_pb2.Box:
    return refit_pb2.Box(start=[side.start for side in box], stop=[side.stop for side in box])


def from_wire(message: refit_pb2.Box) -> Box:
    return tuple(map(range, message.start, message.stop))
