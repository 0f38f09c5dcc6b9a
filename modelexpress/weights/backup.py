"""A storage load does not rewrite tensors such as a rotary table, so a failed pull must not spoil them."""

import tempfile

from modelexpress.errors import WeightsError
from modelexpress.weights.weights import Weights

_IN_MEMORY = 32 << 20


class Backup:
    """A copy of the tensors that no state dict holds."""

    def __init__(self, weights: Weights) -> None:
        self._derived = Weights(weights.derived, {})
        self._derived.synchronize()
        self._access = self._derived.access(staged=True)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        try:
            for piece in range(len(self._derived.pieces)):
                self._file.writelines(self._access(piece).outgoing(piece))
        except OSError as error:
            self.close()
            raise WeightsError(f"cannot back up the tensors that no checkpoint restores: {error}") from None

    def restore(self) -> None:
        self._file.seek(0)
        for piece in range(len(self._derived.pieces)):
            with self._access(piece).incoming(piece) as buffers:
                for buffer in buffers:
                    buffer[:] = self._file.read(len(buffer))
        self.close()

    def close(self) -> None:
        self._file.close()
