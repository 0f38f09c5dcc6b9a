"""One rank's load, with or without an engine: find, build, pull, or wait for a turn at storage."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from modelexpress.errors import LoadError, ModelExpressError, NoSourceError, RegistryError
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.report import LoadReport, log_load
from modelexpress.load.storage_claim import StorageClaim
from modelexpress.load.target import Agreement, Target
from modelexpress.load.vote import Ballot, Verdict
from modelexpress.model.weights import Weights
from modelexpress.pieces.manifest import Manifest
from modelexpress.pull.find import Finder
from modelexpress.pull.loop import Pull
from modelexpress.pull.peer_client import Source
from modelexpress.pull.progress import Receipts
from modelexpress.registry.client.catalog import near_miss
from modelexpress.serve import metrics
from modelexpress.serve.share import Shard, Share, new_name
from modelexpress.serve.worker import Worker
from modelexpress.text import plain
from modelexpress.transport.nixl.reach import host_label
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

# A fleet whose members cannot reach each other must not read storage one replica after another.
_MOST_PULLS = 3


@dataclass
class _Named:
    worker: Worker
    identity: SourceIdentity
    rank: int
    finder: Finder


class Load:
    """`run` is the whole load. An engine that goes on filling or finishing the model calls its two halves."""

    def __init__(self, target: Target) -> None:
        self.share: Share | None = None
        self._target, self._agree = target, Agreement(target)
        self._named: _Named | None = None
        self._weights: Weights | None = None
        self._manifest: Manifest | None = None  # Set once all its pieces are in place.
        self._receipts: Receipts = {}
        self._started = self._storage_started = self._pull_seconds = self._transfer_seconds = 0.0
        self._reason: str | None = None  # For reading storage.
        self._kind = "none"
        self._claim: StorageClaim | None = None
        self._refused_at_first = 0
        self._renewal = contextlib.ExitStack()

    def run(self) -> LoadReport:
        self.start()
        return self.finish()

    def start(self) -> bool:
        """Whether the weights came from peers. Waiters keep waiting until `finish` or `abort`."""
        self._started = time.monotonic()
        with self._aborting_on_error():
            try:
                self._from_peers()
            except LoadError as error:
                self._reason, self._kind = self._explain(error)
            # Outside the handler, whose traceback would keep the first model alive beside the second.
            if self._reason is not None:
                self._read_storage(self._reason)
        return self._reason is None

    def changed_since_pull(self) -> str:
        """Between the halves: names a pulled tensor that the engine has altered, and follows any that it only moved."""
        pulled, manifest = self._weights, self._manifest
        if not pulled or not manifest:
            return ""
        weights = self._target.discover_loaded()
        if weights.layout.digest != pulled.layout.digest:
            return weights.layout.first_difference(pulled.layout)
        if weights.spans.address.tolist() != pulled.spans.address.tolist():
            if self.share:
                self.share.withdraw()
            pulled.release()
            self.share, self._weights = None, weights
        return weights.changed_since(manifest)

    def abort(self) -> None:
        """In place of `finish`, for a load that has failed."""
        self._renewal.close()
        self._give_up_pull()
        self._release()
        metrics.LOADS.labels("failed", self._kind).inc()

    def finish(self) -> LoadReport:
        """Shares the weights, which must be final, and writes the log line."""
        started, reason = self._started, self._reason
        with self._aborting_on_error():
            summary = self._share_pulled() if reason is None else self._share_stored(reason)
        metrics.count_load(summary, self._kind, time.monotonic() - started)
        named = self._named
        log_load(named.identity.mx_source_id if named else "", named.rank if named else None, summary)
        by_source: Counter[str] = Counter()
        for piece, (_, worker_id, _) in self._receipts.items():
            by_source[worker_id] += self._weights.pieces.size[piece] if self._weights else 0
        return LoadReport(
            origin="peer" if reason is None else "storage",
            reason=summary.reason,
            seconds=time.monotonic() - started,
            transfer_seconds=self._transfer_seconds,
            bytes_by_source=dict(by_source),
            transport=summary.transport,
        )

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _explain(self, error: LoadError) -> tuple[str, str]:
        """The reason for storage, as one line and as a metric's label."""
        reason, kind, named = str(error), error.kind, self._named
        if named and kind == "no_source":
            with contextlib.suppress(ModelExpressError):
                if miss := self._target.attempt(lambda: near_miss(named.worker.registry, named.identity)):
                    reason, kind = f"{reason}; {miss}", "near_miss"
        return plain(" ".join(reason.split())), kind

    def _from_peers(self) -> None:
        """Raises LoadError, on every rank at once, when storage is the way."""
        named = self._agree.on(self._identify)
        owner = self._target.vote(Ballot(Verdict.GO, new_name())).text
        claim = StorageClaim(named.worker, named.identity.mx_source_id, owner)
        pulls = 0
        while True:
            try:
                sources = self._agree.on(lambda: self._find(named, claim))
                self._release()
                sources = self._agree.on(lambda: self._check_layouts(named, sources))  # noqa: B023
                pulls += 1
                self._agree.on(lambda: self._pull(named, sources))  # noqa: B023
                self._agree.on(self._adopt)
                return
            except NoSourceError as error:
                reason, kind = str(error), error.kind
            # A source may have appeared just before the claim came free, so its holder has looked once more.
            if self._claim or pulls == _MOST_PULLS:
                raise LoadError(reason, kind=kind)
            self._wait(named, claim, reason, kind)

    def _find(self, named: _Named, claim: StorageClaim) -> list[Source]:
        named.worker.require_open()
        try:
            return [] if self._manifest else named.finder.find()
        except RegistryError as error:
            if claim.is_waiting:  # The claim decides how long an outage may last.
                raise NoSourceError(str(error), kind=error.kind) from None
            raise

    def _wait(self, named: _Named, claim: StorageClaim, reason: str, kind: str) -> None:
        target = self._target
        self._agree.on(lambda: self._stop_if_waiting_is_vain(named.finder, reason))
        # A worker that keeps to its own host neither waits for other hosts nor makes them wait.
        place = f" on {host_label()}" if named.worker.settings.is_closed else ""
        scope = self._agree.on_text(lambda: target.claim_scope(was_refused=bool(named.finder.refused)) + place)
        outcome = self._agree.on_text(
            lambda: claim.wait(scope, can_load=target.can_read_storage) if target.is_leader else ""
        )
        if outcome == "ours":
            self._claim = claim
        elif outcome == "overdue":
            late = "the replica that is reading storage took longer than MX_WAIT_TIMEOUT"
            raise LoadError(f"{reason}; {late}", kind="timeout")
        elif outcome != "look":
            raise LoadError(reason, kind=kind)
        claim.follow(scope, is_waiting=outcome == "look")

    def _stop_if_waiting_is_vain(self, finder: Finder, reason: str) -> None:
        """A model that loading reshapes is refused whoever loads it, and its replicas would load one by one."""
        if refused := finder.refused_storage_loads():
            self._refused_at_first = self._refused_at_first or refused
            if refused > self._refused_at_first:
                raise LoadError(reason, kind="layout")

    def _identify(self) -> _Named:
        worker, identity, rank = self._target.identify()
        self._named = _Named(worker, identity, rank, Finder(worker.registry, identity, rank, worker.settings))
        return self._named

    def _check_layouts(self, named: _Named, sources: list[Source]) -> list[Source]:
        if self._manifest:
            return []
        self._weights = self._weights or self._target.prepare(sources[0].description.hints)
        return named.finder.with_same_layout(sources, self._weights)

    def _pull(self, named: _Named, sources: list[Source]) -> None:
        """Two storage loads may differ in padding, so one pull combines only sources of one manifest."""
        worker, started = named.worker, time.monotonic()
        for manifest_id, first in {source.manifest.id: source for source in sources}.items():
            if self._manifest or not self._weights:
                break
            shard = Shard(named.identity, named.rank, self._weights, first.manifest, dict(first.description.hints))
            known = [source for source in sources if source.manifest.id == manifest_id]
            pull = Pull(shard, known, self._receipts, named.finder.failures, worker)
            complete, self.share = pull.run()
            self._transfer_seconds += pull.transfer_seconds
            self._manifest = first.manifest if complete else None
        self._pull_seconds += time.monotonic() - started
        if not self._manifest:
            raise named.finder.nothing_left() if named.finder.failures else NoSourceError("no source sent more pieces")

    def _adopt(self) -> None:
        if self._named:
            self._named.worker.require_open()
        for write in self._weights.scalar_writes(self._manifest) if self._weights and self._manifest else ():
            write()
        self._target.adopt()

    def _share_pulled(self) -> peer_pb2.Summary:
        transports = sorted({transport for _, _, transport in self._receipts.values()})
        summary = peer_pb2.Summary(origin="peer", transport="+".join(transports), seconds=self._pull_seconds)
        self._publish(summary)
        return summary

    def _read_storage(self, reason: str) -> None:
        if self._claim:
            self._renewal.enter_context(self._claim.renewing())
        self._give_up_pull()
        self._storage_started = time.monotonic()
        self._target.read_storage(reason, to_share=self._named is not None)

    def _share_stored(self, reason: str) -> peer_pb2.Summary:
        summary = peer_pb2.Summary(origin="storage", reason=reason, seconds=time.monotonic() - self._storage_started)
        with self._renewal:
            self._publish(summary)
        if self._claim:
            # Waiters need every rank, so the claim ends only when all have published.
            outcome = self._target.vote(Ballot(Verdict.GO if self.share else Verdict.STOP))
            self._release(abandon=outcome.verdict != Verdict.GO)
        return summary

    def _give_up_pull(self) -> None:
        if self.share:
            self.share.withdraw()
        if self._weights:
            self._weights.release()
        self.share = self._weights = self._manifest = None
        self._receipts.clear()
        self._target.discard()

    def _publish(self, summary: peer_pb2.Summary) -> None:
        def publish() -> None:
            summary.shard, summary.experts = self._target.describe()
            if named := self._named:
                weights = self._weights or self._target.discover_loaded()
                summary.bytes = weights.pieces.nbytes
                if not self.share:
                    manifest = self._manifest or weights.take_manifest()
                    self.share = named.worker.open(
                        Shard(named.identity, named.rank, weights, manifest, self._target.hints())
                    )
                named.worker.publish(self.share, summary)

        try:
            self._target.attempt(publish)
        except ModelExpressError as error:
            if self.share:
                self.share.withdraw()
            self.share = None
            if self._named:
                log.warning("the weights are loaded but not shared: %s", error)

    def _release(self, *, abandon: bool = False) -> None:
        claim, self._claim = self._claim, None
        if claim and self._target.is_leader:
            claim.release(abandon=abandon)
