"""What a worker owns: its registry connection and its shares."""

import logging
import multiprocessing.util
import threading

from modelexpress.errors import LoadError, SettingsError
from modelexpress.identity.source import SourceIdentity
from modelexpress.peer.find import find_sources
from modelexpress.peer.report import rate_text, size_text
from modelexpress.peer.share import Shard, Share
from modelexpress.peer.source import Source
from modelexpress.registry.client import Connection
from modelexpress.settings import Address, Settings
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

NO_REGISTRY = "MX_SERVER_ADDRESS is not set"
# A start waits on the registry twice, to find sources and to publish, and may lose 5 s in all.
_REGISTRY_SECONDS = 2


class Node:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.shares: list[Share] = []
        self._lock = threading.Lock()
        self._registry = None
        if settings.server_address:
            self._registry = Connection(Address.parse(settings.server_address), settings, _REGISTRY_SECONDS)
        # Unlike atexit, this also runs in the children of multiprocessing, which engines' workers are.
        self.close = multiprocessing.util.Finalize(None, self._close, exitpriority=0)

    def find(self, identity: SourceIdentity, rank: int) -> list[Source]:
        if self._registry is None:
            raise LoadError(NO_REGISTRY)
        return find_sources(self._registry, identity, rank, self.settings)

    def share(self, shard: Shard) -> Share:
        if self._registry is None:
            raise SettingsError(f"{NO_REGISTRY}. Set it to the address of `modelexpress serve`.")
        share = Share(shard, self._registry, self.settings)
        with self._lock:
            self.shares = [*self.shares, share]
        return share

    def drop(self, share: Share) -> None:
        share.withdraw()
        with self._lock:
            self.shares = [other for other in self.shares if other is not share]

    def _close(self) -> None:
        for share in self.shares:
            self.drop(share)
        if self._registry:
            self._registry.close()


def log_load(source_id: str, rank: int | None, summary: peer_pb2.Summary) -> None:
    """The one line that each load writes."""
    fields = {
        "id": source_id,
        "rank": "" if rank is None else str(rank),
        "shard": summary.shard and f'"{summary.shard}"',
        "experts": summary.experts,
        "transport": summary.transport,
        "bytes": summary.bytes and f'"{size_text(summary.bytes)}"',
        "seconds": f"{summary.seconds:.2f}",
        "rate": summary.bytes and f'"{rate_text(summary.bytes, summary.seconds)}"',
        "reason": summary.reason and f'"{" ".join(summary.reason.split())}"',
    }
    log.info("loaded: origin=%s %s", summary.origin, " ".join(f"{k}={v}" for k, v in fields.items() if v))
