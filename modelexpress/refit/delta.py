"""The lossless difference between two versions of a bundle.

A bundle is read as 16-bit words, in blocks of 65,536. A delta is a little-endian uint32 for each block, which counts
its changed words, then each of those words' place in its block, then their new values, both as uint16.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from modelexpress.model.memory import host_buffer

_BLOCK = 1 << 16
_STRETCH = 16 * _BLOCK  # Worked on at once, which bounds the temporary arrays.


def _words(buffer: torch.Tensor) -> NDArray[np.uint16]:
    return buffer.numpy().view("<u2")


def encode(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor | None:
    """None if it would not save half of the bytes."""
    before, after = _words(old), _words(new)
    counts, places, values, changed = [], [], [], 0
    for start in range(0, len(after), _STRETCH):
        stretch = after[start : start + _STRETCH]
        found = np.flatnonzero(stretch != before[start : start + _STRETCH])
        if 8 * (changed := changed + len(found)) > len(new):
            return None
        counts.append(np.bincount(found // _BLOCK, minlength=-(-len(stretch) // _BLOCK)).astype("<u4").view("<u2"))
        places.append(found.astype("<u2"))
        values.append(stretch[found])
    delta = host_buffer(2 * sum(map(len, counts)) + 4 * changed)
    np.concatenate([*counts, *places, *values], out=_words(delta))
    return delta


def apply(delta: torch.Tensor, bundle: torch.Tensor) -> None:
    """Stops at anything that does not fit. The bundle's digests decide what came of it."""
    target, words = _words(bundle), _words(delta[: len(delta) & -2])
    head = 2 * -(-len(target) // _BLOCK)
    if len(words) < head:
        return
    counts = words[:head].view("<u4").astype(np.int64)
    if len(words) != head + 2 * counts.sum():
        return
    places, values = words[head:].reshape(2, -1)
    ends = np.cumsum(counts).tolist()
    for block in np.flatnonzero(counts).tolist():
        mine, into = slice(ends[block] - int(counts[block]), ends[block]), target[block * _BLOCK : (block + 1) * _BLOCK]
        if places[mine].max() >= len(into):
            return
        into[places[mine]] = values[mine]
