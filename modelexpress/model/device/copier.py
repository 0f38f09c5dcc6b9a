"""Copies many fragments with a number of launches that follows their bytes, and not their count."""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from modelexpress.model.device.accelerator import Stream
from modelexpress.pieces.fragments import Ints

# The copy engine takes nothing from the engine's kernels, but a call of it costs as much as moving this many bytes.
_WORTH_A_CALL = 256 << 10
_ROWS = 4096


class Copier:
    """For one thread. Large fragments go to the copy engine, and all small ones share one launch of a kernel."""

    def __init__(self, stream: Stream, kernels: ModuleType | None) -> None:
        self._stream, self._kernels = stream, kernels
        # The kernel reads its rows from the host, so that a source holds no device memory for serving.
        self._rows = stream.accelerator.pinned(_ROWS * 24).view(torch.int64).view(_ROWS, 3)
        self._mark: Any = None

    def start(self, to: Ints, to_device: torch.device, source: Ints, source_device: torch.device, length: Ints) -> None:
        rows = _joined(to, source, length)
        is_large = rows[:, 2] >= (_WORTH_A_CALL if self._kernels else 1)
        small = rows[~is_large]
        self.wait()
        with self._stream.current():
            try:
                for one_to, one_source, nbytes in rows[is_large].tolist():
                    self._stream.copy(one_to, to_device, one_source, source_device, nbytes)
                for first in range(0, len(small), _ROWS):
                    self._launch(small[first : first + _ROWS])
            finally:
                self._mark = self._stream.mark()

    def _launch(self, rows: Ints) -> None:
        if self._kernels:
            self.wait()  # An earlier launch may still be reading the rows.
            self._rows.numpy()[: len(rows)] = rows
            self._stream.launch(self._kernels.copy_rows, len(rows), self._rows, warps=4)
            self._mark = self._stream.mark()

    def wait(self) -> None:
        """Returns once every copy that was started has landed."""
        mark, self._mark = self._mark, None
        if mark is not None:
            self._stream.wait(mark)


def _joined(to: Ints, source: Ints, length: Ints) -> Ints:
    """A row for each run of fragments that follow each other on both sides, as the pieces of one tensor do."""
    opens = np.ones(len(length), bool)
    opens[1:] = (to[1:] != to[:-1] + length[:-1]) | (source[1:] != source[:-1] + length[:-1])
    return np.stack([to[opens], source[opens], np.add.reduceat(length, np.flatnonzero(opens))], axis=1)
