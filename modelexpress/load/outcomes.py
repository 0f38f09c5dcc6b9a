"""What the attempt to load from peers ends in. Every rank of a replica gets the same kind of outcome."""

from collections import Counter
from dataclasses import dataclass

from modelexpress.identity.source import SourceIdentity
from modelexpress.load.storage_claim import StorageClaim
from modelexpress.model.weights import Weights
from modelexpress.pieces.manifest import Manifest
from modelexpress.pull.progress import Receipts
from modelexpress.serve.share import Share
from modelexpress.serve.worker import Worker


@dataclass(frozen=True)
class Wanted:
    """The shard that this rank needs, and the worker that will look for it and share it."""

    worker: Worker
    identity: SourceIdentity
    rank: int


@dataclass(frozen=True)
class Pulled:
    """Every piece is in place and verified."""

    wanted: Wanted
    weights: Weights
    manifest: Manifest
    relay: Share | None  # The share that has been serving pieces during the pull.
    receipts: Receipts
    transfer_seconds: float

    @property
    def transports(self) -> str:
        return "+".join(sorted({transport for _, _, transport in self.receipts.values()}))

    @property
    def bytes_by_source(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for piece, (_, worker_id, _) in self.receipts.items():
            sizes[worker_id] += self.weights.pieces.size[piece]
        return dict(sizes)


@dataclass(frozen=True)
class NeedsStorage:
    """Whatever was built for a pull has been freed."""

    wanted: Wanted | None  # None if these weights cannot be named, and so will not be shared.
    reason: str
    kind: str  # The reason as a metric's label.
    claim: StorageClaim | None = None  # Set if other replicas are waiting for this load.
