"""A storage load does not rewrite tensors such as a rotary table, so a failed pull must not spoil them."""

import tempfile
from collections.abc import Iterable

from torch import nn

from modelexpress.errors import WeightsError
from modelexpress.model.contents import Scope
from modelexpress.model.discover import discover
from modelexpress.model.weights import Weights
from modelexpress.pieces.channels import Channels

_IN_MEMORY = 32 << 20


class Backup:
    """A copy of the tensors that no state dict holds."""

    def __init__(self, weights: Weights) -> None:
        self._derived = Weights(weights.derived, {})
        self._derived.synchronize()
        self._channels, self._pieces = Channels(self._derived), range(len(self._derived.pieces))
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        try:
            self._channels.send(self._pieces, self._file.writelines)
        except OSError as error:
            self.close()
            raise WeightsError(f"cannot back up the tensors that no checkpoint restores: {error}") from None

    @classmethod
    def of_modules(cls, modules: Iterable[nn.Module], scope: Scope) -> "Backup":
        return cls(discover(nn.ModuleList(modules), scope))

    def restore(self) -> None:
        self._file.seek(0)
        list(self._channels.receive(self._pieces, self._read_into))
        self.close()

    def _read_into(self, buffers: list[memoryview]) -> None:
        for buffer in buffers:
            buffer[:] = self._file.read(len(buffer))

    def close(self) -> None:
        self._file.close()
