"""One rank's load, with or without an engine: try peers, else read storage, and then share the weights."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

from modelexpress.errors import ModelExpressError
from modelexpress.load.from_peers import from_peers
from modelexpress.load.outcomes import NeedsStorage, Pulled
from modelexpress.load.report import LoadReport, log_load
from modelexpress.load.target import Target
from modelexpress.load.vote import Ballot, Verdict
from modelexpress.serve import metrics
from modelexpress.serve.share import Shard, Share
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)


class Load:
    """Making one fills the model, and `finish` shares it. Between the two, an engine may go on completing the model.

    Replicas that wait for our storage load keep waiting until `finish` or `abort`.
    """

    def __init__(self, target: Target) -> None:
        self.share: Share | None = None
        self._target, self._started = target, time.monotonic()
        try:
            self._outcome = from_peers(target)
        except BaseException:
            metrics.LOADS.labels("failed", "none").inc()
            raise
        self._storage_started = time.monotonic()
        if isinstance(outcome := self._outcome, NeedsStorage):
            with self._aborting_on_error():
                target.read_storage(outcome.reason, to_share=outcome.wanted is not None)

    @property
    def is_from_peers(self) -> bool:
        return isinstance(self._outcome, Pulled)

    def finish(self) -> LoadReport:
        """Shares the weights, which must be final, and writes the log line."""
        outcome = self._outcome
        with self._aborting_on_error():
            if isinstance(outcome, Pulled):
                summary = peer_pb2.Summary(origin="peer", transport=outcome.transports, seconds=outcome.seconds)
            else:
                seconds = time.monotonic() - self._storage_started
                summary = peer_pb2.Summary(origin="storage", reason=outcome.reason, seconds=seconds)
            self._share_if_possible(summary)
            if isinstance(outcome, NeedsStorage) and outcome.claim:
                # Waiters need every rank, so the claim ends only when all have published.
                outcome.claim.stop_renewing()
                everyone = self._target.vote(Ballot(Verdict.GO if self.share else Verdict.STOP))
                outcome.claim.release(abandon=everyone.verdict != Verdict.GO)
        return self._report(summary)

    def abort(self) -> None:
        """Takes the place of `finish` for a load that has failed."""
        outcome = self._outcome
        if share := self.share or (outcome.relay if isinstance(outcome, Pulled) else None):
            share.withdraw()
        self.share = None
        if isinstance(outcome, Pulled):
            outcome.weights.release()
        elif outcome.claim:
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
        if pulled and pulled.relay:
            wanted.worker.publish(pulled.relay, summary)
            return pulled.relay
        manifest = pulled.manifest if pulled else weights.take_manifest()
        return wanted.worker.offer(Shard(wanted.identity, wanted.rank, weights, manifest, target.hints()), summary)

    def _report(self, summary: peer_pb2.Summary) -> LoadReport:
        outcome, seconds, wanted = self._outcome, time.monotonic() - self._started, self._outcome.wanted
        metrics.count_load(summary, self._kind, seconds)
        log_load(wanted.identity.mx_source_id if wanted else "", wanted.rank if wanted else None, summary)
        if isinstance(outcome, NeedsStorage):
            return LoadReport(origin="storage", reason=outcome.reason, seconds=seconds)
        return LoadReport(
            origin="peer",
            seconds=seconds,
            transfer_seconds=outcome.transfer_seconds,
            bytes_by_source=outcome.bytes_by_source,
            transport=outcome.transports,
        )

    @property
    def _kind(self) -> str:
        return self._outcome.kind if isinstance(self._outcome, NeedsStorage) else "none"

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise
