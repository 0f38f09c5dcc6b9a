"""The memory that versions wait in: on the device while MX_REFIT_DEVICE_BYTES lasts, and then on the host."""

import contextlib
import threading
import weakref

import torch

from modelexpress.model.device.accelerator import HOST
from modelexpress.model.memory import host_buffer


class StagingMemory:
    def __init__(self, budget: int) -> None:
        self._left, self._lock = budget, threading.RLock()

    def on_device(self, nbytes: int, device: torch.device) -> torch.Tensor | None:
        """Zeros, which count against the budget for as long as they live. None if they do not fit."""
        # Buffers are written outside inference mode too.
        with self._lock, contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode(False):
            if device != HOST and 0 < nbytes <= self._left:
                buffer = torch.zeros(nbytes, dtype=torch.uint8, device=device)
                self._add(-nbytes)
                weakref.finalize(buffer.untyped_storage(), self._add, nbytes)
                return buffer
        return None

    def buffer(self, nbytes: int, device: torch.device) -> torch.Tensor:
        buffer = self.on_device(nbytes, device)
        return host_buffer(nbytes) if buffer is None else buffer

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        if (buffer := self.on_device(tensor.nbytes, tensor.device)) is None:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
        return buffer.view(tensor.dtype).view(tensor.shape)

    def _add(self, nbytes: int) -> None:
        with self._lock:
            self._left += nbytes
