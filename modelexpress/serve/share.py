"""One shard on offer to other workers."""

import contextlib
import json
import logging
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from modelexpress import limits, p2p_pb2
from modelexpress.errors import TransportError
from modelexpress.identity.source import SourceIdentity
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.store import PieceStore, Watch
from modelexpress.registry import labels
from modelexpress.registry.convert import to_wire
from modelexpress.serve import metrics
from modelexpress.serve.leases import Leases
from modelexpress.serve.parts import PartList
from modelexpress.serve.server import Served
from modelexpress.settings import Settings
from modelexpress.transport.nixl.reach import host_label
from modelexpress.wire import peer_pb2, swarm_pb2

if TYPE_CHECKING:
    from modelexpress.serve.worker import Worker

log = logging.getLogger(__name__)

_LONGEST_REASON = 600
_MOST_SOURCES_NAMED = 8
_REVOKE_SECONDS = 3


def new_name() -> str:
    return f"{socket.gethostname()[:40]}-{secrets.token_hex(6)}"


@dataclass(frozen=True)
class Shard:
    identity: SourceIdentity
    rank: int
    weights: PieceStore
    manifest: Manifest
    hints: Mapping[str, str] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)  # More labels for its record.
    worker_id: str = field(default_factory=new_name)
    parts: PartList | None = None  # For readers of other layouts.

    def __str__(self) -> str:
        return f"{self.identity.mx_source_id} rank {self.rank}"

    @property
    def swarm(self) -> str:
        """Once its experts have moved, it is no whole copy of anything."""
        return "moved" if self.parts and self.parts.has_moved else self.manifest.id

    def changed(self) -> str:
        return self.weights.changed_since(self.parts.as_it_is_now(self.manifest) if self.parts else self.manifest)

    def membership(self, settings: Settings) -> swarm_pb2.SyncRequest:
        role = {labels.HOLDER: "yes"} if labels.HOLDER in self.notes else {}
        return swarm_pb2.SyncRequest(
            mx_source_id=self.identity.mx_source_id,
            rank=self.rank,
            manifest_id=self.swarm,
            worker_id=self.worker_id,
            place={"host": host_label(), **settings.labels, **role},
            keep_seconds=3 * max(settings.heartbeat_interval_secs, 5),
        )


class Share:
    """Serves the pieces that it has, and is listed as a source once published.

    It can be withdrawn and offered again, but only ever with the bytes of its manifest.
    """

    def __init__(self, shard: Shard, worker: "Worker") -> None:
        self.shard = shard
        self._worker = worker
        self.summary = peer_pb2.Summary()
        self._lock = threading.RLock()
        self._offer: _Offer | None = _Offer(shard, worker)

    def relay(self) -> tuple[str, Leases]:
        """For a pull that is under way: returns our endpoint, and where to announce each verified piece."""
        return self._worker.server.listen(), self._current().leases

    @property
    def is_withdrawn(self) -> bool:
        return self._offer is None

    def publish(self, summary: peer_pb2.Summary) -> None:
        with self._lock:
            self.summary = summary
            self._current().publish(self.shard, summary, self._give_up)

    @contextlib.contextmanager
    def moving(self, layer: str, experts: Sequence[int]) -> Iterator[None]:
        """The body puts these logical experts in the layer's slots. It waits for no reader, and none holds it up."""
        parts = self.shard.parts
        if not parts or not parts.has_slots(layer):  # Then we cannot say what the layer holds afterwards.
            self.withdraw()
        arrivals = parts.arrivals(layer, experts) if parts else {}
        if parts and arrivals:
            pieces = parts.change(arrivals, have_arrived=False)
            if offer := self._offer:
                offer.leases.take_away(pieces)
        yield
        if parts and arrivals:
            parts.change(arrivals, have_arrived=True)

    def when_withdrawn(self, callback: Callable[[], None]) -> None:
        with self._lock:
            self._offer.stack.callback(callback) if self._offer else callback()

    def _give_up(self, tensor: str) -> None:
        """For good. We let go of the memory too, since whoever moved it wants it back."""
        with self._lock:
            if self._offer:
                log.warning("not sharing %s: the memory of %s was freed or moved", self.shard, tensor)
                self.withdraw()
                self.shard.weights.release()

    def _current(self) -> "_Offer":
        if self._offer is None:
            raise TransportError("the share was withdrawn")
        return self._offer

    def stop_admitting(self) -> Leases | None:
        """Unlists the share and turns new readers away. Returns the present readers' leases."""
        with self._lock:
            if offer := self._offer:
                offer.leases.stop_admitting()
                offer.listing.close()
            return offer.leases if offer else None

    def withdraw(self) -> None:
        """Afterwards the weights may change or be freed."""
        with self._lock:
            offer, self._offer = self._offer, None
            if offer:
                offer.close()

    def offer_if_intact(self, after: str) -> None:
        """Checks every digest, then stays or goes back on offer, or withdraws."""
        with self._lock:
            if changed := self.shard.changed():
                log.warning("not sharing %s: %s changed during %s", self.shard, changed, after)
                self.withdraw()
            elif self._offer is None and not self._worker.is_leaving:
                # Under the old name, a goodbye that reaches the registry late would end the new offer.
                self.shard = replace(self.shard, worker_id=new_name())
                self._offer = _Offer(self.shard, self._worker)
                self.publish(self.summary)
                log.info("sharing %s again after %s", self.shard, after)


class _Offer:
    """Owns a share's exporters, its entry in the server and its heartbeat, and closes them in the reverse order."""

    def __init__(self, shard: Shard, worker: "Worker") -> None:
        self._shard, self._worker = shard, worker
        server, settings = worker.server, worker.settings
        self._watch: Watch | None = None
        self.leases = Leases(0, settings.max_upload_rate, patience=2 * max(settings.stall_timeout, 1))
        self._description = peer_pb2.Description(
            mx_source_id=shard.identity.mx_source_id,
            rank=shard.rank,
            manifest=shard.manifest.to_wire(),
            hints=shard.hints,
            identity=to_wire(shard.identity).SerializeToString(),
        )
        with contextlib.ExitStack() as stack:
            exporters = [stack.enter_context(contextlib.closing(e)) for e in worker.transports.exporters(shard.weights)]
            served = Served(self._description, shard.weights, self.leases, exporters, self._is_intact, None, {})
            server.shares[shard.worker_id] = served
            stack.callback(server.shares.pop, shard.worker_id)
            stack.callback(self._revoke)
            self.listing = stack.enter_context(contextlib.ExitStack())
            self.stack = stack.pop_all()

    def _is_intact(self) -> bool:
        return self._watch is None or self._watch.is_intact()

    def publish(self, shard: Shard, summary: peer_pb2.Summary, on_loss: Callable[[str], None]) -> None:
        """A relay's `shard` has gained its parts and labels since the pull began."""
        self._shard, served = shard, self._worker.server.shares
        served[shard.worker_id] = served[shard.worker_id]._replace(parts=shard.parts, notes=shard.notes)
        self._watch = self._watch or self._shard.weights.watch(on_loss)
        self._description.summary.CopyFrom(summary)
        self.leases.set_have((1 << self._shard.manifest.count) - 1)
        self.listing.callback(self._worker.heartbeat.keep_listed(self._records))
        metrics.SHARES.inc()
        self.listing.callback(metrics.SHARES.dec)

    def close(self) -> None:
        self.stack.close()
        if self._watch:  # Last, so that a thread that is about to free the memory waits for the readers to leave.
            self._watch.close()

    def _records(self) -> tuple[p2p_pb2.PublishMetadataRequest, swarm_pb2.SyncRequest]:
        shard, member = self._shard, self._shard.membership(self._worker.settings)
        member.endpoint, member.state = self._worker.server.listen(), member.COMPLETE
        summary = self._description.summary
        sources = dict(Counter(dict(summary.bytes_by_source)).most_common(_MOST_SOURCES_NAMED))
        notes = {
            **shard.notes,
            labels.MANIFEST: shard.manifest.id,
            labels.LAYOUT: shard.manifest.layout_digest,
            labels.ORIGIN: summary.origin,
            labels.REASON: summary.reason[:_LONGEST_REASON],
            labels.SECONDS: f"{summary.seconds:.2f}" if summary.seconds else "",
            labels.SOURCES: text if sources and len(text := json.dumps(sources)) <= limits.STRING_LENGTH else "",
        }
        worker = p2p_pb2.WorkerMetadata(
            worker_rank=shard.rank,
            status=p2p_pb2.SOURCE_STATUS_READY,
            updated_at=int(time.time() * 1000),
            worker_grpc_endpoint=member.endpoint,
            accelerator=shard.weights.device.kind,
            topology={**member.place, **{name: note for name, note in notes.items() if note}},
        )
        identity = to_wire(shard.identity)
        return p2p_pb2.PublishMetadataRequest(identity=identity, worker=worker, worker_id=shard.worker_id), member

    def _revoke(self) -> None:
        if not self.leases.revoke(_REVOKE_SECONDS):
            log.warning("a reader of %s did not leave within %d s and is cut off", self._shard, _REVOKE_SECONDS)
