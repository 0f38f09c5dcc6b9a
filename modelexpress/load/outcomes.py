"""What the attempt to load from peers ends in. Every rank of a replica gets the same kind of outcome."""

from collections import Counter
from dataclasses import dataclass, field

from modelexpress.identity.source import SourceIdentity
from modelexpress.load.storage_claim import StorageClaim
from modelexpress.load.target import Target
from modelexpress.model.weights import Weights
from modelexpress.pieces.manifest import Manifest
from modelexpress.pull.progress import Receipts, bytes_received
from modelexpress.serve.share import Share
from modelexpress.serve.worker import Worker
from modelexpress.wire import peer_pb2


@dataclass(frozen=True)
class Wanted:
    """The shard that this rank needs, and the worker that will look for it and share it."""

    worker: Worker
    identity: SourceIdentity
    rank: int
    replica: str = ""  # A name that all ranks of the replica have.


@dataclass
class Pulled:
    """Every piece is in place and verified."""

    wanted: Wanted
    weights: Weights
    manifest: Manifest
    relay: Share | None  # The share that has been serving pieces during the pull.
    receipts: Receipts
    transfer_seconds: float
    parts: peer_pb2.Parts | None = None
    # With another tp: the bytes that were pulled to be loaded again, by source and transport.
    resharded: Counter[tuple[str, str]] = field(default_factory=Counter)
    storage_bytes: int = 0  # What peers did not have.
    reason: str = ""  # Why not.
    claim: StorageClaim | None = None  # Set if other replicas are waiting for this load.

    def adopt(self, target: Target) -> None:
        self.wanted.worker.require_open()
        for write in self.weights.scalar_writes(self.manifest):
            write()
        target.adopt()

    def _received(self) -> Counter[tuple[str, str]]:
        return self.resharded + bytes_received(self.weights, self.receipts)

    @property
    def transports(self) -> str:
        return "+".join(sorted({transport for _, transport in self._received()}))

    @property
    def bytes_by_source(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for (worker_id, _), nbytes in self._received().items():
            sizes[worker_id] += nbytes
        return dict(sizes)


@dataclass(frozen=True)
class NeedsStorage:
    """Whatever was built for a pull has been freed."""

    wanted: Wanted | None  # None if these weights cannot be named, and so will not be shared.
    reason: str
    kind: str  # The reason as a metric's label.
    claim: StorageClaim | None = None  # Set if other replicas are waiting for this load.
