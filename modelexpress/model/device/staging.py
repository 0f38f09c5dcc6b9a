"""Moves device memory to and from the host through two pinned buffers: one is copied while the other is on the wire."""

import itertools
from types import ModuleType

from modelexpress.model.device.accelerator import HOST, Accelerator, Stream
from modelexpress.model.device.copier import Copier
from modelexpress.pieces.fragments import Fragments
from modelexpress.pieces.regions import Wire

# Smaller than a large model's piece, so that even a batch of one piece overlaps its copies with the wire.
BUFFER_BYTES = 4 << 20


class _Buffer:
    def __init__(self, stream: Stream, kernels: ModuleType | None, nbytes: int) -> None:
        self._device, self._pinned = stream.accelerator.device, stream.accelerator.pinned(nbytes)
        self._copier = Copier(stream, kernels)
        self.wait = self._copier.wait

    def view(self, chunk: Fragments) -> memoryview:
        """Waits for the copy that is using this buffer."""
        self.wait()
        return self._pinned.numpy().data[: chunk.length.sum()]

    def start_download(self, chunk: Fragments) -> None:
        self._copier.start(
            self._pinned.data_ptr() + chunk.starts()[:-1], HOST, chunk.address, self._device, chunk.length
        )

    def start_upload(self, chunk: Fragments) -> None:
        self._copier.start(
            chunk.address, self._device, self._pinned.data_ptr() + chunk.starts()[:-1], HOST, chunk.length
        )


class Staging:
    """For one thread. When a call returns or raises, none of its copies is still under way."""

    def __init__(self, accelerator: Accelerator, kernels: ModuleType | None, most_bytes: int) -> None:
        self._nbytes, stream = min(most_bytes, BUFFER_BYTES), accelerator.stream()
        self._buffers = [_Buffer(stream, kernels, self._nbytes) for _ in range(2)]

    def send(self, fragments: Fragments, send: Wire) -> None:
        ready = None
        try:
            for chunk, buffer in zip(fragments.chunks(self._nbytes), itertools.cycle(self._buffers)):
                buffer.start_download(chunk)
                if ready:
                    send([ready[0].view(ready[1])])
                ready = buffer, chunk
            if ready:
                send([ready[0].view(ready[1])])
        finally:
            self._wait()

    def receive(self, fragments: Fragments, fill: Wire) -> None:
        try:
            for chunk, buffer in zip(fragments.chunks(self._nbytes), itertools.cycle(self._buffers)):
                fill([buffer.view(chunk)])
                buffer.start_upload(chunk)
        finally:
            self._wait()

    def _wait(self) -> None:
        for buffer in self._buffers:
            buffer.wait()
