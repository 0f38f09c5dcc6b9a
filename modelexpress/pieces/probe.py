"""Reads host memory through the kernel, which answers a bad address with an error and not with a signal."""

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence

import numpy as np

from modelexpress.pieces.fragments import Ints

IOV_MAX = 1024  # The most buffers that one system call takes.
# It is small enough to stay in a core's cache.
_COPY_BYTES = 256 << 10

_pwritev = ctypes.CDLL(None).pwritev
_pwritev.argtypes, _pwritev.restype = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_long), ctypes.c_ssize_t


def first_unreadable(addresses: Ints) -> int | None:
    """The index of the first address that cannot be read."""
    vectors = np.stack([addresses, np.ones_like(addresses)], axis=1)
    with open(os.memfd_create("mx-probe"), "wb", buffering=0) as sink:
        at = 0
        while len(batch := vectors[at : at + IOV_MAX]):
            done = _pwritev(sink.fileno(), batch.ctypes.data, len(batch), 0)
            # A write may fail for any of its addresses, so the first is then tried alone.
            if done < 1 and _pwritev(sink.fileno(), batch.ctypes.data, 1, 0) != 1:
                return at
            at += max(done, 1)
    return None


class SafeCopy:
    """For code that reads memory itself, as OpenSSL does, when that memory could be freed under it."""

    def __init__(self) -> None:
        self._file = os.memfd_create("mx-copy")
        os.ftruncate(self._file, _COPY_BYTES)
        self._view = memoryview(mmap.mmap(self._file, _COPY_BYTES))

    def chunks(self, buffers: Sequence[memoryview]) -> Iterator[memoryview]:
        """Each is valid until the next is asked for. Raises OSError at memory that has gone."""
        for rest in buffers:
            while rest:
                copied = os.pwrite(self._file, rest[:_COPY_BYTES], 0)
                yield self._view[:copied]
                rest = rest[copied:]

    def close(self) -> None:
        os.close(self._file)
