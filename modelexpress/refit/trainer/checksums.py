"""Digests of a trainer's tensors, which are equal for equal values on any device and with any strides."""

import ctypes

import numpy as np
import torch
import xxhash

from modelexpress.model.device.accelerator import HOST, accelerator_for
from modelexpress.model.device.digester import Digester, kernels_for
from modelexpress.pieces.fragments import Fragments, addresses
from modelexpress.refit import packing

# A GPU digests many short inputs at once, and one long input slowly.
_CHUNK_BYTES = 1 << 20


class Checksums:
    def __init__(self) -> None:
        self._digesters: dict[torch.device, Digester] = {}

    def of(self, tensor: torch.Tensor) -> str:
        dense = tensor.detach().contiguous()
        starts = np.arange(0, dense.nbytes, _CHUNK_BYTES)
        chunks = Fragments(addresses([dense.data_ptr()]) + starts, np.minimum(dense.nbytes - starts, _CHUNK_BYTES))
        if not len(starts):
            return packing.digest(b"")
        return packing.digest(b"".join(self._digests(chunks, dense.device)))

    def _digests(self, chunks: Fragments, device: torch.device) -> list[bytes]:
        if device == HOST:
            places = zip(chunks.address.tolist(), chunks.length.tolist(), strict=True)
            return [xxhash.xxh3_128_digest((ctypes.c_ubyte * size).from_address(at)) for at, size in places]
        accelerator = accelerator_for(device)
        if device not in self._digesters:
            self._digesters[device] = Digester(accelerator, kernels_for(accelerator))
        accelerator.synchronize()
        return self._digesters[device].digests(chunks, np.ones_like(chunks.length))

    def close(self) -> None:
        for digester in self._digesters.values():
            digester.free_scratch()
