"""The engine builds a model once, so after a failed pull storage must find it as it was constructed."""

from typing import Any

import torch
from torch import nn

from modelexpress.engines.trtllm.state import tensors_of
from modelexpress.model.backup import Backup
from modelexpress.model.weights import Weights

_SMALL_BYTES = 1 << 20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Snapshot:
    """Notes a model's wiring, and the values that a checkpoint might not replace."""

    def __init__(self, model: nn.Module) -> None:
        # Preparing a receiver registers aliases, which the engine's weight loader would take for layers to load.
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (table, table.copy())
            for module in model.modules()
            for table in (vars(module), module._modules, module._parameters, module._buffers)
        ]
        self._data = [(tensor, tensor.data) for tensor in (*model.parameters(), *model.buffers())]
        # A constructor may set default scales, tables or zero padding. A copy of everything would double the model.
        copied: dict[str, torch.Tensor] = {}
        self._constants: list[tuple[torch.Tensor, int]] = []
        for name, tensor in tensors_of(model).items():
            if tensor.nbytes <= _SMALL_BYTES or not isinstance(tensor, nn.Parameter):
                copied[name] = tensor
            elif not tensor.is_meta:
                bits = tensor.data.view(_INTEGERS[tensor.element_size()])
                low, high = map(int, torch.aminmax(bits))
                if low == high:
                    self._constants.append((bits, low))
        self._backup = Backup(Weights(copied, {}, derived=frozenset(copied)))

    def restore(self) -> None:
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for tensor, data in self._data:
            tensor.data = data
        for bits, value in self._constants:
            bits.fill_(value)
        self._backup.restore()

    def close(self) -> None:
        self._backup.close()
