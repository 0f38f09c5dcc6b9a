"""One rank's load, with or without an engine: try peers, else read storage, and then share the weights."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

from modelexpress.errors import LoadError, ModelExpressError
from modelexpress.load.family.offer import family_labels, list_parts
from modelexpress.load.from_peers import from_peers
from modelexpress.load.outcomes import NeedsStorage, Pulled, Wanted
from modelexpress.load.report import LoadReport, log_load
from modelexpress.load.status import Status
from modelexpress.load.target import Target
from modelexpress.load.vote import Ballot, Verdict
from modelexpress.model.weights import Weights
from modelexpress.pieces.manifest import Manifest
from modelexpress.serve import metrics
from modelexpress.serve.parts import PartList
from modelexpress.serve.share import Shard, Share
from modelexpress.settings import StorageSettings
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)


def fill(target: Target, settings: StorageSettings | None = None, nbytes: int = 0) -> "Load":
    """Fills the model from peers or else from storage. `nbytes` is its size, if that is known before it is built."""
    started, status = time.monotonic(), Status(target.start_limit)
    try:
        outcome = from_peers(target, status, nbytes)
    except BaseException:
        status.end()
        metrics.LOADS.labels("failed", "none").inc()
        raise
    load = Load(target, status, outcome, started)
    if isinstance(outcome, NeedsStorage):
        with load.aborting_on_error():
            # The ranks vote, so that none starts on storage and its collectives while another gives up.
            is_required = (settings or StorageSettings()).require_peers
            if target.vote(Ballot(Verdict.STOP if is_required else Verdict.GO)).verdict != Verdict.GO:
                raise LoadError(f"MX_REQUIRE_PEERS forbids reading storage, and {outcome.reason}", kind=outcome.kind)
            status.reading_storage()
            target.read_storage(outcome.reason, to_share=outcome.wanted is not None)
    return load


class Load:
    """A model that has been filled. An engine may go on completing it, and then calls `finish` to share it.

    Replicas that wait for our storage load keep waiting until `finish` or `abort`.
    """

    def __init__(self, target: Target, status: Status, outcome: Pulled | NeedsStorage, started: float) -> None:
        self.share: Share | None = None
        self._target, self._status, self._outcome = target, status, outcome
        self._started, self._storage_started = started, time.monotonic()

    @property
    def is_from_peers(self) -> bool:
        return isinstance(self._outcome, Pulled)

    def finish(self) -> LoadReport:
        """Shares the weights, which must be final, and writes the log line."""
        outcome = self._outcome
        with self.aborting_on_error():
            if isinstance(outcome, Pulled):
                summary = peer_pb2.Summary(
                    origin="storage" if outcome.storage_bytes else "peer",
                    reason=outcome.reason,
                    bytes_from_storage=outcome.storage_bytes,
                    transport=outcome.transports,
                    transfer_seconds=outcome.transfer_seconds,
                    bytes_by_source=outcome.bytes_by_source,
                )
            else:
                seconds = time.monotonic() - self._storage_started
                summary = peer_pb2.Summary(origin="storage", reason=outcome.reason, transfer_seconds=seconds)
            self._share_if_possible(summary)
            if outcome.claim:
                # Waiters need every rank, so the claim ends only when all have published.
                outcome.claim.stop_renewing()
                # If we are only leaving, the next owner will be able to share.
                is_leaving = outcome.wanted is not None and outcome.wanted.worker.is_leaving
                everyone = self._target.vote(Ballot(Verdict.GO if self.share or is_leaving else Verdict.STOP))
                outcome.claim.release(abandon=everyone.verdict != Verdict.GO)
        self._status.end()
        return self._report(summary)

    def abort(self) -> None:
        """Takes the place of `finish` for a load that has failed."""
        outcome = self._outcome
        self._status.end()
        if share := self.share or (outcome.relay if isinstance(outcome, Pulled) else None):
            share.withdraw()
        self.share = None
        if isinstance(outcome, Pulled):
            outcome.weights.release()
        if outcome.claim:
            outcome.claim.release()
        self._target.discard()
        metrics.LOADS.labels("failed", self._kind).inc()

    def changed_since_pull(self) -> str:
        """Before `finish`: names a pulled tensor that the engine has altered, and follows any that it only moved."""
        if not isinstance(pulled := self._outcome, Pulled):
            return ""
        weights = self._target.discover_loaded()
        if weights.layout.digest != pulled.weights.layout.digest:
            return weights.layout.first_difference(pulled.weights.layout)
        if weights.spans.address.tolist() != pulled.weights.spans.address.tolist():
            if pulled.relay:
                pulled.relay.withdraw()
            pulled.weights.release()
            self._outcome = dataclasses.replace(pulled, weights=weights, relay=None)
        return weights.changed_since(pulled.manifest)

    def _share_if_possible(self, summary: peer_pb2.Summary) -> None:
        """The model is loaded, so nothing that goes wrong here may stop it from serving."""
        summary.seconds = time.monotonic() - self._started
        try:
            self.share = self._target.attempt(lambda: self._offer(summary))
        except ModelExpressError as error:
            if isinstance(self._outcome, Pulled) and self._outcome.relay:
                self._outcome.relay.withdraw()
            if self._outcome.wanted:
                log.warning("the weights are loaded but not shared: %s", error)

    def _offer(self, summary: peer_pb2.Summary) -> Share | None:
        target, wanted = self._target, self._outcome.wanted
        pulled = self._outcome if isinstance(self._outcome, Pulled) else None
        summary.shard, summary.experts = target.describe()
        if not wanted:
            return None
        weights = pulled.weights if pulled else target.discover_loaded()
        summary.bytes = weights.pieces.nbytes
        if pulled:
            manifest, listed = pulled.manifest, pulled.parts
        else:
            summary.bytes_from_storage, manifest = summary.bytes, weights.take_manifest()
            listed = self._parts_if_possible(wanted, weights, manifest)
        relay = pulled.relay if pulled else None
        shard = relay.shard if relay else Shard(wanted.identity, wanted.rank, weights, manifest, target.hints())
        if listed:
            notes = family_labels(wanted.identity, listed, wanted.replica)
            shard = dataclasses.replace(shard, parts=PartList(weights, listed), notes=notes)
        summary.seconds = time.monotonic() - self._started
        if not relay:
            return wanted.worker.offer(shard, summary)
        relay.shard = shard
        wanted.worker.publish(relay, summary)
        return relay

    def _parts_if_possible(self, wanted: Wanted, weights: Weights, manifest: Manifest) -> peer_pb2.Parts | None:
        def describe() -> peer_pb2.Parts | None:
            description = family.describe_loaded(weights) if (family := self._target.family) else None
            return list_parts(wanted.identity, description, weights.pieces.parts, manifest, {}) if description else None

        try:
            return self._target.attempt(describe)
        except ModelExpressError as error:
            log.warning("the weights are shared only within their own layout: %s", error)
            return None

    def _report(self, summary: peer_pb2.Summary) -> LoadReport:
        """The metrics, the log line, the report and the registry's record all come from this one summary."""
        wanted = self._outcome.wanted
        metrics.count_load(summary, self._kind)
        log_load(wanted.identity.mx_source_id if wanted else "", wanted.rank if wanted else None, summary)
        return LoadReport(
            origin="peer" if summary.origin == "peer" else "storage",
            reason=summary.reason,
            seconds=summary.seconds,
            transfer_seconds=summary.transfer_seconds if self.is_from_peers else 0,
            bytes_by_source=dict(summary.bytes_by_source),
            bytes_from_storage=summary.bytes_from_storage,
            transport=summary.transport,
        )

    @property
    def _kind(self) -> str:
        if isinstance(self._outcome, NeedsStorage):
            return self._outcome.kind
        return "other_layout" if self._outcome.storage_bytes else "none"

    @contextlib.contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise
