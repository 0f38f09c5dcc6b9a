"""Reads from one worker until it fails or is no longer needed."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from modelexpress.errors import ConnectionLostError, SourceError
from modelexpress.pull.peer_client import Lease, PeerClient
from modelexpress.pull.progress import PullProgress
from modelexpress.threads import DaemonExecutor
from modelexpress.transport.choice import Dialer
from modelexpress.transport.contract import Link
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

_REPORT_SECONDS = 1


class Upstream:
    def __init__(self, client: PeerClient, progress: PullProgress, dialer: Dialer) -> None:
        self._client, self._progress, self._dialer = client, progress, dialer
        self.overlap = client.overlap
        self._name = client.worker_id
        self._transport = ""
        self._stopping = False
        self._unreported: queue.SimpleQueue[int] = queue.SimpleQueue()  # The size of each verified batch.
        self._wake: queue.SimpleQueue[Future[None] | None] = queue.SimpleQueue()
        self.done = DaemonExecutor().submit(self._run)

    def stop(self) -> None:
        self._stopping = True
        self._wake.put(None)

    def _run(self) -> None:
        """A dropped connection gets a second try. Under `auto`, so does each further transport, down to TCP."""
        failed: dict[str, str] = {}
        may_reconnect = True
        while True:
            self._transport = ""
            try:
                return self._read(failed)
            except SourceError as error:
                if self._stopping:
                    raise
                if self._transport not in ("", "tcp") and self._dialer.settings.transport == "auto":
                    failed[self._transport] = str(error)
                elif isinstance(error, ConnectionLostError) and may_reconnect:
                    may_reconnect = False
                else:
                    raise
                log.debug("trying %s again: %s", self._client, error)

    def _read(self, failed: dict[str, str]) -> None:
        # Its own queue, so that the threads of a first try cannot end the second.
        self._wake = queue.SimpleQueue()
        wake = self._wake
        if self._stopping:
            return

        def start(job: Callable[..., None], *args: object) -> Future[None]:
            future = DaemonExecutor().submit(job, *args)
            future.add_done_callback(wake.put)
            return future

        with self._client.lease() as lease, self._reporting(lease), contextlib.ExitStack() as fence:
            link = self._dialer.connect(self._client.address.host, lease.grant, self.overlap, failed)
            self._transport = link.transport
            self._progress.join(self._name, link.lanes, self.overlap)
            lanes: list[Future[None]] = []
            # These run from the last to the first, and all before the lease ends.
            fence.callback(self._progress.leave, self._name)
            fence.callback(link.close)
            fence.callback(wait, lanes)
            fence.callback(link.abort)
            fence.callback(self._progress.stop, self._name)
            start(self._listen, lease.availability)
            lanes += [start(self._run_lane, link, lane) for lane in range(link.lanes)]
            if ended := wake.get():
                ended.result()

    @contextlib.contextmanager
    def _reporting(self, lease: Lease) -> Iterator[None]:
        """The source counts these bytes. A report of none, as while we register our memory, shows that we live."""
        done, lock = threading.Event(), threading.Lock()

        def report() -> None:
            with lock:
                lease.report(self._transport, sum(self._unreported.get() for _ in range(self._unreported.qsize())))

        def keep_reporting() -> None:
            while not done.wait(_REPORT_SECONDS):
                report()

        DaemonExecutor().submit(keep_reporting)
        try:
            yield
            report()
        finally:
            done.set()

    def _listen(self, availability: Iterator[peer_pb2.Availability]) -> None:
        for item in availability:
            self._progress.hear(self._name, item)

    def _run_lane(self, link: Link, lane: int) -> None:
        progress = self._progress
        # A lane that starts after the pull has ended gets no batch, and so touches no device.
        while batch := progress.next_batch(self._name):
            with contextlib.closing(link.read(lane, batch)) as landed:
                for pieces in landed:
                    self._unreported.put(progress.verify(self._name, link.transport, pieces))
