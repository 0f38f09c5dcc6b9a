"""The process that loads the made-up weights."""

import contextlib
import importlib.util
import logging.handlers
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from modelexpress.errors import LoadError
from modelexpress.load.peer import Peer
from modelexpress.load.report import LoadReport
from modelexpress.model.device import digester
from modelexpress.model.device.accelerator import accelerator_for
from modelexpress.model.discover import discover
from modelexpress.pull.find import Finder
from modelexpress.pull.progress import PullProgress
from modelexpress.selftest import model, sockets
from modelexpress.selftest.children import CheckError
from modelexpress.selftest.source import RAW_BYTES
from modelexpress.serve import metrics
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings
from modelexpress.transport import choice

_RAW_TRIES = 3
_COPY_BYTES = 1 << 30


class ReaderProcess:
    def __init__(self, memory: str, layers: int) -> None:
        self._device = model.use_memory(memory, is_reader=True)
        self._model = model.empty_model(layers, self._device)
        self._raw = torch.ones(RAW_BYTES, dtype=torch.uint8).numpy().data
        self._log = logging.handlers.BufferingHandler(capacity=1000)
        choice.log.addHandler(self._log)
        choice.log.setLevel(logging.INFO)

    def prove_kernels(self) -> bool:
        """False without Triton. Loads would pass with broken kernels too, by digesting through the host."""
        if not importlib.util.find_spec("triton"):
            return False
        digester.log.addHandler(warnings := logging.handlers.BufferingHandler(capacity=10))
        if not digester.kernels_for(accelerator_for(self._device)):
            raise CheckError("; ".join(record.getMessage() for record in warnings.buffer))
        return True

    def copy_between_gpus(self) -> float:
        """The bytes a second of one large copy from the source's GPU to ours."""
        theirs, ours = (torch.ones(_COPY_BYTES, dtype=torch.uint8, device=where) for where in ("cuda:0", self._device))
        times = []
        for _ in range(_RAW_TRIES + 1):
            started = time.monotonic()
            ours.copy_(theirs)
            torch.cuda.synchronize(self._device)
            times.append(time.monotonic() - started)
        return _COPY_BYTES / min(times)

    def load(self, settings: Settings) -> LoadReport:
        """Passes only if every byte is right, and if no transport failed and left the work to another."""
        report = self._load(settings)
        if failures := [record for record in self._log.buffer if record.levelno >= logging.WARNING]:
            raise CheckError(failures[0].getMessage())
        if not model.is_filled(self._model):
            raise CheckError("the load succeeded with wrong bytes")
        return report

    def keep_loading(self, settings: Settings, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._load(settings)

    def last_log_line(self) -> str:
        return self._log.buffer[-1].getMessage() if self._log.buffer else ""

    def refuse_damage(self, settings: Settings) -> None:
        before = _digest_failures()
        try:
            self._load(settings)
        except LoadError:
            if _digest_failures() == before:
                raise
        else:
            raise CheckError("a damaged piece was accepted")

    def die_while_loading(self, settings: Settings) -> None:
        """The first pieces have just landed then, and the other lanes' reads are in flight."""
        PullProgress.verify = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # type: ignore[assignment, method-assign]
        self._load(settings)

    def _load(self, settings: Settings) -> LoadReport:
        model.clear(self._model)
        self._log.flush()
        with Peer(settings) as peer:
            return peer.load(model.IDENTITY, rank=0, weights=self._model)

    def receive(self, host: str, port: int, setup: int) -> float:
        return sockets.receive(self._raw, host, port, sockets.SETUPS[setup][0])

    def read_unverified(self, settings: Settings) -> float:
        """The bytes a second of a one-sided link that is given all pieces at once, and digests none."""
        weights = discover(self._model)
        with contextlib.ExitStack() as stack:
            worker = stack.enter_context(contextlib.closing(Worker(settings, weights.device)))
            source = Finder(worker.registry, model.IDENTITY, 0, worker.trust).find()[0]
            grant = stack.enter_context(source.lease()).grant
            dialer = stack.enter_context(contextlib.closing(choice.Dialer(weights, worker.transports)))
            link = stack.enter_context(contextlib.closing(dialer.connect(source.address.host, grant)))
            pool, pieces = stack.enter_context(ThreadPoolExecutor(link.lanes)), range(len(weights.pieces))

            def timed() -> float:
                started = time.monotonic()
                list(pool.map(lambda lane: list(link.read(lane, pieces[lane :: link.lanes])), range(link.lanes)))
                return time.monotonic() - started

            return weights.pieces.nbytes / min(timed() for _ in range(_RAW_TRIES))


def _digest_failures() -> float:
    return next(iter(metrics.DIGEST_FAILURES.collect())).samples[0].value
