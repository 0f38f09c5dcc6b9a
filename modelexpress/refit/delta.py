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
    """None if it would not save half of the bytes.

    The changes are counted first. Listing those of a dense stretch takes 8 MB, which malloc then keeps for each thread.
    """
    before, after, changed = _words(old), _words(new), 0
    stretches = [slice(start, start + _STRETCH) for start in range(0, len(after), _STRETCH)]
    for stretch in stretches:
        if 8 * (changed := changed + int(np.count_nonzero(after[stretch] != before[stretch]))) > len(new):
            return None
    head, done = _head_words(after), 0
    words = _words(delta := host_buffer(2 * head + 4 * changed))
    counts, (places, values) = words[:head].view("<u4"), words[head:].reshape(2, -1)
    for stretch in stretches:
        found = np.flatnonzero(after[stretch] != before[stretch])
        by_block = np.bincount(found // _BLOCK)
        counts[stretch.start // _BLOCK :][: len(by_block)] = by_block
        places[done:][: len(found)], values[done:][: len(found)] = found % _BLOCK, after[stretch][found]
        done += len(found)
    return delta


def _head_words(bundle: NDArray[np.uint16]) -> int:
    return 2 * -(-len(bundle) // _BLOCK)


def apply(delta: torch.Tensor, bundle: torch.Tensor) -> None:
    """Stops at anything that does not fit. The bundle's digests decide what came of it."""
    target, words = _words(bundle), _words(delta[: len(delta) & -2])
    head = _head_words(target)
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
