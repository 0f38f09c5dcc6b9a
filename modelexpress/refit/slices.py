"""Which part of each tensor that it is given a trainer's rank publishes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from modelexpress.errors import RefitError
from modelexpress.identity.source import short_digest
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box

# A tensor that several ranks have is divided among them in blocks of at least this size.
_BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class Slice:
    """`tensor` is the block that starts at `offset` in a whole tensor of `shape`."""

    tensor: torch.Tensor
    offset: Sequence[int]
    shape: Sequence[int]


class OwnedSlice(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    box: Box


def is_whole(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not hasattr(value, "device_mesh")


def own_part(name: str, value: Any, rank: int, world_size: int) -> tuple[OwnedSlice, torch.Tensor] | None:
    if not isinstance(name, str) or not isinstance(value, Slice | torch.Tensor):
        raise RefitError(f"weights must pair names with tensors, DTensors or Slices, not {name!r} with {type(value)}")
    if isinstance(value, Slice):
        return _checked(name, value)
    if is_whole(value):
        return _own_rows(*_checked(name, Slice(value, [0] * value.ndim, value.shape)), rank, world_size)
    return _from_dtensor(name, value)


def shared_copy(value: Any) -> tuple[str, torch.Tensor] | None:
    """If other ranks are given the same values, a name for that group of ranks, and this rank's copy."""
    if is_whole(value):
        return "all", value
    if isinstance(value, Slice) or (coordinate := value.device_mesh.get_coordinate()) is None:
        return None
    along = [slice(None) if how.is_replicate() else at for how, at in zip(value.placements, coordinate, strict=True)]
    ranks = sorted(value.device_mesh.mesh[tuple(along)].flatten().tolist())
    return (short_digest(str(ranks)), value.detach().to_local()) if len(ranks) > 1 else None


def _from_dtensor(name: str, tensor: Any) -> tuple[OwnedSlice, torch.Tensor] | None:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, copy, copies = tensor.device_mesh, 0, 1
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            raise RefitError(f"{name} is a partial sum on each rank. Redistribute it to shards or replicas first.")
        if placement.is_replicate():
            copy, copies = copy * mesh.size(axis) + coordinate[axis], copies * mesh.size(axis)
    size, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, tensor.placements)
    local = tensor.detach().to_local()
    if 0 in size:
        local, offset = local.new_empty(size), (0,) * tensor.ndim
    if tuple(local.shape) != tuple(size):
        raise RefitError(f"{name} has a shard of {list(local.shape)}, not {list(size)}. Pass it as a Slice.")
    return _own_rows(*_checked(name, Slice(local, offset, tensor.shape)), copy, copies)


def _checked(name: str, part: Slice) -> tuple[OwnedSlice, torch.Tensor]:
    tensor = part.tensor
    plain = is_whole(tensor) and not hasattr(tensor, "__tensor_flatten__")
    if not plain or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        raise RefitError(f"{name} is not a dense tensor with memory of its own. Convert it to the checkpoint's form.")
    try:
        shape = boxes.shape_of(boxes.whole(part.shape))
        box = tuple(range(at, at + length) for at, length in zip(part.offset, tensor.shape, strict=True))
    except (TypeError, ValueError):
        raise RefitError(f"{name} needs an offset and a shape of {tensor.ndim} whole numbers each") from None
    if not boxes.contains(boxes.whole(shape), box):
        raise RefitError(f"{name}{boxes.text(box)} does not lie within its shape, {list(part.shape)}")
    return OwnedSlice(name, tensor.dtype, shape, box), tensor.detach()


def _own_rows(
    owned: OwnedSlice, tensor: torch.Tensor, copy: int, copies: int
) -> tuple[OwnedSlice, torch.Tensor] | None:
    """The rows that this one of several copies publishes. The tensor's name decides, so ranks need not confer."""
    rows = len(tensor) if tensor.ndim else 1
    blocks = max(min(copies, rows, tensor.nbytes // _BLOCK_BYTES), 1)
    block = (copy - zlib.crc32(owned.name.encode())) % copies
    if block >= blocks:
        return None
    if blocks == 1:
        return owned, tensor
    mine = slice(rows * block // blocks, rows * (block + 1) // blocks)
    return owned._replace(box=(owned.box[0][mine], *owned.box[1:])), tensor[mine]
