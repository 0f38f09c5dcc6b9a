"""Takes the xxh3-128 digests of device memory, which equal those of the same bytes on the host."""

import functools
import importlib
import logging
import os
import random
import threading
from types import ModuleType

import numpy as np
import torch
import xxhash

from modelexpress.errors import WeightsError
from modelexpress.model.device.accelerator import HOST, Accelerator
from modelexpress.model.device.staging import BUFFER_BYTES, Staging
from modelexpress.pieces import xxh3
from modelexpress.pieces.fragments import Fragments, Ints, running_total

log = logging.getLogger(__name__)

_TILE_BYTES = xxh3.TILE_BLOCKS * xxh3.BLOCK_BYTES
_TILE_SUMS = xxh3.TILE_BLOCKS * 8
# The chain of a 16 MiB piece takes as long as reading a gigabyte does, so a launch must cover more than that. Its sums
# are a sixteenth of its input: at most 128 MiB.
LAUNCH_BYTES = 2 << 30


class Digester:
    """Any thread may call it. All calls share one stream and one scratch buffer, which bounds the device memory."""

    def __init__(self, accelerator: Accelerator, kernels: ModuleType | None) -> None:
        self._accelerator, self._kernels = accelerator, kernels
        self._stream = accelerator.stream()
        self._lock = threading.Lock()
        self._sums: torch.Tensor | None = None
        self._staging: Staging | None = None

    def digests(self, fragments: Fragments, counts: Ints) -> list[bytes]:
        """One for each input. The first input is the first `counts[0]` fragments, and so on."""
        sizes = np.diff(fragments.starts()[running_total(counts)])
        is_long = (sizes > xxh3.LONGEST_SHORT_INPUT) & bool(self._kernels)
        in_long = np.repeat(is_long, counts)
        long = iter(self._on_device(fragments.where(in_long), counts[is_long], sizes[is_long]))
        short = iter(self._on_host(fragments.where(~in_long), sizes[~is_long]))
        return [next(long if each else short) for each in is_long.tolist()]

    def free_scratch(self) -> None:
        with self._lock:
            had_scratch, self._sums, self._staging = self._sums is not None, None, None
        if had_scratch:
            self._accelerator.return_freed_memory()

    def _on_device(self, fragments: Fragments, counts: Ints, sizes: Ints) -> list[bytes]:
        if not len(sizes) or not self._kernels:
            return []
        accelerator, stream = self._accelerator, self._stream
        tiles = running_total(-(-sizes // _TILE_BYTES))
        columns = [xxh3.KEYS, fragments.address, fragments.starts(), running_total(counts), tiles]
        table = accelerator.pinned(8 * sum(map(len, columns)))
        np.concatenate(columns, out=table.numpy().view(np.int64))
        results = accelerator.pinned(xxh3.DIGEST_BYTES * len(sizes)).view(torch.uint64)

        with self._lock, stream.current():
            sums = self._scratch(max(min(tiles[-1], LAUNCH_BYTES // _TILE_BYTES), np.diff(tiles).max()))
            uploaded = torch.empty(len(table) // 8, dtype=torch.int64, device=accelerator.device)
            stream.copy(uploaded.data_ptr(), accelerator.device, table.data_ptr(), HOST, len(table))
            keys, *others = uploaded.split([len(column) for column in columns])
            arguments = keys.view(torch.uint64), *others, sums
            first = 0
            while first < len(sizes):
                end = int(tiles.searchsorted(tiles[first] + len(sums) // _TILE_SUMS, side="right")) - 1
                stream.launch(self._kernels.sum_blocks, int(tiles[end] - tiles[first]), *arguments, first, end, warps=8)
                stream.launch(self._kernels.finish_digests, end - first, *arguments, first, results, warps=1)
                first = end
            done = stream.mark()
        stream.wait(done)
        return [row.tobytes() for row in results.numpy().astype(">u8").reshape(-1, 2)]

    def _scratch(self, tiles: int) -> torch.Tensor:
        """It doubles when it grows, so the sizes that it has outgrown add up to less than itself."""
        if self._sums is None or len(self._sums) < tiles * _TILE_SUMS:
            words = _TILE_SUMS << int(tiles - 1).bit_length()
            try:
                self._sums = torch.empty(words, dtype=torch.uint64, device=self._accelerator.device)
            except torch.OutOfMemoryError:
                raise WeightsError(
                    f"{self._accelerator.device} lacks the {words >> 17} MiB that checking its weights takes. "
                    "Leave more of its memory free."
                ) from None
        return self._sums

    def _on_host(self, fragments: Fragments, sizes: Ints) -> list[bytes]:
        hashes = [xxhash.xxh3_128() for _ in sizes]
        left, index = sizes.tolist(), 0

        def take(buffers: list[memoryview]) -> None:
            nonlocal index
            (data,) = buffers
            while data:
                part, data = data[: left[index]], data[left[index] :]
                hashes[index].update(part)
                left[index] -= len(part)
                index += not left[index]

        if any(left):
            with self._lock:
                self._staging = self._staging or Staging(self._accelerator, self._kernels, BUFFER_BYTES)
                self._staging.send(fragments, take)
        return [each.digest() for each in hashes]


@functools.cache
def kernels_for(accelerator: Accelerator) -> ModuleType | None:
    """Our kernels, compiled and proved on this device. None if they cannot run on it."""
    if accelerator.device == HOST and os.environ.get("TRITON_INTERPRET") != "1":
        return None
    try:
        kernels = importlib.import_module("modelexpress.model.device.kernels")
        _prove(accelerator, kernels)
    except Exception as error:  # noqa: BLE001  Triton's compilers and drivers raise errors of every kind.
        log.warning(
            "digests of %s memory go through the host, which is slower, because our kernels do not work here (%s: %s). "
            "They need Triton and a C compiler.",
            accelerator.device,
            type(error).__name__,
            error,
        )
        return None
    return kernels


def _prove(accelerator: Accelerator, kernels: ModuleType) -> None:
    """A miscompiled digest might accept wrong bytes, so every branch of every kernel is checked against xxhash."""
    data = random.Random(0).randbytes(2 * _TILE_BYTES)
    memory = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(accelerator.device)
    accelerator.synchronize()
    offsets, lengths = np.array([3, 8, 1, 5]), np.array([_TILE_BYTES + 1501, 2, 700, 99])
    parts = [data[offset : offset + length] for offset, length in zip(offsets, lengths, strict=True)]
    found = Digester(accelerator, kernels).digests(Fragments(memory.data_ptr() + offsets, lengths), np.array([3, 1]))
    if found != [xxhash.xxh3_128_digest(b"".join(parts[:3])), xxhash.xxh3_128_digest(parts[3])]:
        raise WeightsError("its digests differ from xxhash's")
