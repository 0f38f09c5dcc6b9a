"""What a worker owns: its connection to the registry, its server, its heartbeat and its shares."""

import contextlib
import logging
import multiprocessing.util
import threading
import time
from collections.abc import Callable, Iterator

from modelexpress.errors import LoadError, SettingsError
from modelexpress.pieces.regions import HOST_DEVICE, Device
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.client.trust import Trust
from modelexpress.serve import metrics
from modelexpress.serve.drain import DrainListener
from modelexpress.serve.heartbeat import Heartbeat
from modelexpress.serve.server import Server
from modelexpress.serve.share import Shard, Share
from modelexpress.settings import Address, Settings
from modelexpress.transport.choice import Transports
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

# For one attempt. It leaves time for a second, which may reach another registry replica.
_REGISTRY_SECONDS = 2
# A request to a source holds only a worker id.
_LARGEST_REQUEST = 8 << 10


class Worker:
    def __init__(
        self, settings: Settings, device: Device = HOST_DEVICE, largest_request: int = _LARGEST_REQUEST
    ) -> None:
        """`device` is the accelerator that this process works on, which `device_in_use` gives."""
        metrics.expose(settings)
        if not settings.server_address:
            raise SettingsError("MX_SERVER_ADDRESS is not set")
        self.settings, self.device, self.trust = settings, device, Trust(settings)
        self.registry = Connection(Address.parse(settings.server_address), settings, _REGISTRY_SECONDS)
        self.shares: list[Share] = []
        self.is_closed = self.is_leaving = False
        self.heartbeat = Heartbeat(self.registry, settings.heartbeat_interval_secs)
        self._interrupts: set[Callable[[], None]] = set()
        # A signal handler may close us while its thread holds this.
        self._lock = threading.RLock()
        self.transports = Transports(settings, device)
        self.server = Server(self.registry, self.transports.tcp, self.trust, largest_request)
        self._drain_listener = DrainListener(self.drain)
        # Unlike atexit, these also run in the children of multiprocessing, which engines' workers are.
        self._drain_at_exit = multiprocessing.util.Finalize(None, self.drain, [settings.drain_timeout], exitpriority=1)
        self.close = multiprocessing.util.Finalize(None, self._close, exitpriority=0)

    def require_open(self) -> None:
        if self.is_closed:
            raise LoadError("this worker has been closed")

    @contextlib.contextmanager
    def interrupting_on_close(self, interrupt: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self.require_open()
            self._interrupts.add(interrupt)
        try:
            yield
        finally:
            self._interrupts.discard(interrupt)

    def offer(self, shard: Shard, summary: peer_pb2.Summary) -> Share:
        """Shares weights that are all in place. When this returns, others can find them."""
        self.publish(share := Share(shard, self), summary)
        return share

    def publish(self, share: Share, summary: peer_pb2.Summary) -> None:
        """Lists a share that has been relaying during a pull, and now has every piece."""
        with self._lock:
            if self.is_leaving:
                share.withdraw()
                raise LoadError(f"this worker has been {'closed' if self.is_closed else 'drained'}")
            self.shares = [*self.shares, share]
        share.publish(summary)
        self.transports.agents.close_unused()

    def replace(self, share: Share, shard: Shard) -> Share:
        """Offers `shard` first, so that nobody finds no source, and lets the old share's readers finish."""
        newer = self.offer(shard, share.summary)
        if leases := share.stop_admitting():
            leases.wait_for_readers(time.monotonic() + self.settings.drain_timeout)
        self.drop(share)
        return newer

    def drop(self, share: Share) -> None:
        share.withdraw()
        with self._lock:
            self.shares = [other for other in self.shares if other is not share]

    def drain(self, timeout: float) -> bool:
        """Stops sharing for good, once the present readers have finished. Returns False if that took too long."""
        with self._lock:
            self.is_leaving = True
        return self.drop_once_read(timeout)

    def drop_once_read(self, timeout: float) -> bool:
        """Ends the present shares as `drain` does, and leaves the worker free to offer others."""
        deadline = time.monotonic() + timeout
        being_read = [leases for share in self.shares if (leases := share.stop_admitting()) and leases.is_being_read]
        if being_read:
            log.info("stopping: taking no new readers, and giving the present ones %g s to finish", timeout)
        if not (in_time := all(leases.wait_for_readers(deadline) for leases in being_read)):
            log.warning("readers did not finish within MX_DRAIN_TIMEOUT=%g s, and must go on elsewhere", timeout)
        for share in self.shares:
            self.drop(share)
        return in_time

    def _close(self) -> None:
        with self._lock:
            self.is_closed = self.is_leaving = True
        self._drain_at_exit.cancel()
        self._drain_listener.close()
        for interrupt in list(self._interrupts):
            interrupt()
        for share in self.shares:
            self.drop(share)
        self.server.close()
        self.transports.close()
        self.registry.close()
