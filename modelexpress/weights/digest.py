"""Digests of pieces. They catch accidents, not an attacker who can also choose the digest."""

import hashlib
from collections.abc import Iterable, Sequence

import torch
import xxhash

DIGEST_BYTES = 16
_ROW_WORDS = 4096
_ROW_BYTES = 4 * _ROW_WORDS


def host_digest(fragments: Iterable[memoryview]) -> bytes:
    digest = xxhash.xxh3_128()
    for fragment in fragments:
        digest.update(fragment)
    return digest.digest()


def row_keys() -> torch.Tensor:
    stream = hashlib.shake_128(b"modelexpress device digest 1").digest(8 * _ROW_WORDS)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64) | 1


class DeviceDigest:
    """Digests memory where it lies, with torch operations.

    Each row of 32-bit words becomes a sum of products with fixed odd 64-bit keys, and only those sums go to
    the host, where xxh3 takes them in order. Words are widened first: in their own width, two flipped sign
    bits would cancel. Integer sums do not depend on the order in which a device adds them up.
    """

    def __init__(self, device: torch.device, largest: int) -> None:
        rows = -(-largest // _ROW_BYTES)
        self._keys = row_keys().to(device)
        self._bytes = torch.empty(rows * _ROW_BYTES, dtype=torch.uint8, device=device)
        self._products = torch.empty((rows, _ROW_WORDS), dtype=torch.int64, device=device)

    def __call__(self, fragments: Sequence[torch.Tensor]) -> bytes:
        size = sum(fragment.numel() for fragment in fragments)
        rows = -(-size // _ROW_BYTES)
        torch.cat(list(fragments), out=self._bytes[:size])
        self._bytes[size : rows * _ROW_BYTES].zero_()
        words = self._bytes[: rows * _ROW_BYTES].view(torch.int32).view(rows, _ROW_WORDS)
        sums = self._products[:rows].copy_(words).mul_(self._keys).sum(dim=1)
        return xxhash.xxh3_128_digest(sums.cpu().numpy().tobytes(), seed=size)
