"""One shard on offer to other workers."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from modelexpress import p2p_pb2
from modelexpress.errors import TransportError
from modelexpress.identity.source import SourceIdentity
from modelexpress.peer.heartbeat import Heartbeat
from modelexpress.peer.service import PeerService
from modelexpress.registry.client import Connection
from modelexpress.registry.convert import to_wire
from modelexpress.settings import Address, Settings
from modelexpress.transport.choice import nixl_exporters
from modelexpress.transport.tcp import TcpExporter
from modelexpress.weights.manifest import Manifest
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 3


@dataclass(frozen=True)
class Shard:
    identity: SourceIdentity
    rank: int
    weights: Weights
    manifest: Manifest
    summary: peer_pb2.Summary = field(default_factory=peer_pb2.Summary)
    hints: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.identity.mx_source_id} rank {self.rank}"


class Share:
    """Can be withdrawn and offered again, but only ever with the bytes of its manifest."""

    def __init__(self, shard: Shard, registry: Connection, settings: Settings) -> None:
        self.shard = shard
        self.worker_id = f"{socket.gethostname()[:40]}-{secrets.token_hex(6)}"
        self._registry = registry
        self._settings = settings
        self._lock = threading.RLock()
        self._offer: _Offer | None = _Offer(shard, self.worker_id, registry, settings)

    def withdraw(self) -> None:
        """Afterwards the weights may change or be freed."""
        with self._lock:
            offer, self._offer = self._offer, None
            if offer:
                offer.close()

    def offer_if_intact(self, after: str) -> None:
        """Checks every digest, then stays or goes back on offer, or withdraws."""
        with self._lock:
            if changed := self.shard.weights.changed_since(self.shard.manifest):
                log.warning("not sharing %s: %s changed during %s", self.shard, changed, after)
                self.withdraw()
            elif self._offer is None:
                self._offer = _Offer(self.shard, self.worker_id, self._registry, self._settings)
                log.info("sharing %s again after %s", self.shard, after)


class _Offer:
    """Owns the transports, the peer service and the heartbeat, and closes them in the reverse order."""

    def __init__(self, shard: Shard, worker_id: str, registry: Connection, settings: Settings) -> None:
        self._shard, self._worker_id, self._registry, self._settings = shard, worker_id, registry, settings
        self._lock = threading.Lock()
        self._endpoint = ""
        self._closed = False
        description = peer_pb2.Description(
            mx_source_id=shard.identity.mx_source_id,
            rank=shard.rank,
            manifest=shard.manifest.to_wire(),
            hints=shard.hints,
            summary=shard.summary,
        )
        with contextlib.ExitStack() as stack:
            self._tcp = TcpExporter(shard.weights, settings.stall_timeout)
            exporters = [self._tcp, *nixl_exporters(shard.weights, settings)]
            for exporter in exporters:
                stack.callback(exporter.close)
            self._service = PeerService(worker_id, description, shard.weights.layout, exporters, settings)
            stack.callback(self._service.close)
            stack.callback(self._drain)
            stack.callback(Heartbeat(registry, self._record, settings.heartbeat_interval_secs).stop)
            self.close = stack.pop_all().close

    def _record(self) -> p2p_pb2.PublishMetadataRequest:
        """Listening waits until here because our address depends on the registry's name resolving."""
        host = self._settings.worker_host or self._registry.local_host()
        with self._lock:
            if self._closed:
                raise TransportError("the share was withdrawn")
            if not self._endpoint:
                self._tcp.listen(host, self._settings.worker_data_port)
                self._endpoint = str(Address(host, self._service.listen(host)))
        worker = p2p_pb2.WorkerMetadata(
            worker_rank=self._shard.rank,
            status=p2p_pb2.SOURCE_STATUS_READY,
            updated_at=int(time.time() * 1000),
            worker_grpc_endpoint=self._endpoint,
            accelerator="cuda" if any(d.type == "cuda" for d in self._shard.weights.spans.devices) else "cpu",
        )
        identity = to_wire(self._shard.identity)
        return p2p_pb2.PublishMetadataRequest(identity=identity, worker=worker, worker_id=self._worker_id)

    def _drain(self) -> None:
        with self._lock:
            self._closed = True
        if not self._service.leases.drain(_DRAIN_SECONDS):
            log.warning("a reader of %s did not leave within %d s and is cut off", self._shard, _DRAIN_SECONDS)
