"""The process that shares the made-up weights."""

import threading
import time
from concurrent.futures import Future

import torch

from modelexpress.load.peer import Peer
from modelexpress.selftest import model, sockets
from modelexpress.selftest.children import CheckError
from modelexpress.settings import Settings
from modelexpress.threads import DaemonExecutor

RAW_BYTES = 256 << 20
_REPLAYS = 50


class SourceProcess:
    def __init__(self, settings: Settings, memory: str, layers: int) -> None:
        self._settings, self._device = settings, model.use_memory(memory)
        self._model = model.empty_model(layers, self._device)
        self._raw = torch.ones(RAW_BYTES, dtype=torch.uint8).numpy().data
        self._stop = threading.Event()
        self._decoding: Future[float] | None = None
        self._peer = Peer(settings)

    def share(self) -> None:
        model.fill(self._model)
        self._peer.share(model.IDENTITY, rank=0, weights=self._model)

    def flip_a_bit(self) -> None:
        model.flip_a_bit(self._model)

    def start_sending(self, setup: int) -> int:
        return sockets.start_sending(self._raw, self._settings.worker_host, *sockets.SETUPS[setup])

    def start_decoding(self, keeps_capturing: bool) -> None:
        self._stop.clear()
        has_begun = threading.Event()
        self._decoding = DaemonExecutor().submit(self._decode, keeps_capturing, has_begun)
        self._decoding.add_done_callback(lambda _: has_begun.set())
        has_begun.wait()

    def stop_decoding(self) -> float:
        """Returns the steps a second."""
        self._stop.set()
        return self._decoding.result() if self._decoding else 0

    def _decode(self, keeps_capturing: bool, has_begun: threading.Event) -> float:
        """Like an engine's decoding, each step replays a CUDA graph that reads weights, and waits for its result."""
        matrices = [tensor.view(torch.int16) for name, tensor in self._model.items() if name.endswith("experts.w13")]

        def step() -> torch.Tensor:
            return torch.stack([matrix.max() for matrix in matrices]).sum()

        expected, graph, steps, started = step().item(), None, 0, time.monotonic()
        while not self._stop.is_set():
            if graph is None or keeps_capturing:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    result = step()
                    has_begun.set()
                    time.sleep(0.02)  # Readers must find the capture open.
                steps, started = 0, time.monotonic()
            for _ in range(_REPLAYS):
                graph.replay()
                if result.item() != expected:
                    raise CheckError("a graph that was captured while serving computes a wrong result")
            steps += _REPLAYS
        return steps / (time.monotonic() - started)
