"""An offloader may give a GPU tensor the address of pinned host memory, which is then shared as host memory.

A NIC cannot register that address as a GPU's, and another process cannot map it.
"""

import ctypes

import torch

from modelexpress.pieces.fragments import addresses
from modelexpress.pieces.probe import first_unreadable


def where_it_lies(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes as a CPU tensor if they are in host memory, and otherwise the tensor itself."""
    storage = tensor.untyped_storage()
    # What torch has allocated on a device is resizable, and the host cannot read a device's own memory.
    if tensor.is_cpu or tensor.is_meta or not tensor.numel() or storage.resizable():
        return tensor
    return host_view(tensor) if first_unreadable(addresses([storage.data_ptr()])) is None else tensor


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    memory = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    vars(memory)["owner"] = storage  # The view must keep the memory alive.
    on_host = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(on_host, tensor.storage_offset(), tensor.shape, tensor.stride())
