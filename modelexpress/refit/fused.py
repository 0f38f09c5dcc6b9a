"""Cuts a shard of one of Megatron's fused tensors into slices of the checkpoint's tensors. Nothing is copied."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modelexpress.errors import RefitError
from modelexpress.refit.slices import Slice


class Band(NamedTuple):
    """The next `rows` of the fused tensor begin at `offset` in `name`, which has `total` rows. Padding has no name."""

    name: str
    rows: int
    offset: int
    total: int


def interleaved_qkv(names: Sequence[str], heads: int, kv_heads: int, head_dim: int) -> list[Band]:
    """Each group of query heads is followed by its key head and its value head."""
    if min(heads, kv_heads, head_dim) < 1 or heads % kv_heads:
        raise RefitError(f"{names[0]} cannot have {heads} query heads in {kv_heads} groups")
    sizes = list(zip(names, (heads // kv_heads * head_dim, head_dim, head_dim), strict=True))
    return [Band(name, rows, group * rows, kv_heads * rows) for group in range(kv_heads) for name, rows in sizes]


def stacked(names: Sequence[str], rows: int) -> list[Band]:
    return [Band(name, rows // len(names), 0, rows // len(names)) for name in names]


def padded(name: str, rows: int, real_rows: int) -> list[Band]:
    if real_rows > rows:
        raise RefitError(f"{name} has {rows} rows, and the checkpoint's vocabulary {real_rows}")
    return [Band(name, real_rows, 0, real_rows), Band("", rows - real_rows, 0, 0)]


def split(part: Slice, bands: Sequence[Band]) -> Iterator[tuple[str, Slice]]:
    """The shard may begin and end anywhere, as it does when there are more ranks than key heads."""
    if (rows := sum(band.rows for band in bands)) != part.shape[0]:
        raise RefitError(f"the fused tensor of {bands[0].name} has {part.shape[0]} rows, and should have {rows}")
    first, start = part.offset[0], 0
    for band in bands:
        low, high = max(first, start), min(first + len(part.tensor), start + band.rows)
        if band.name and low < high:
            offset, shape = (band.offset + low - start, *part.offset[1:]), (band.total, *part.shape[1:])
            yield band.name, Slice(part.tensor[low - first : high - first], offset, shape)
        start += band.rows
