"""Pulls one rank's shard from peers, or decides that the replica must read storage.

Loaders contain collectives, so the ranks of a replica vote after each step and all take the same path.
"""

import contextlib
import dataclasses
import functools

from modelexpress.errors import LoadError, ModelExpressError, NoSourceError, OutageError, SourceError
from modelexpress.identity.family import family_of
from modelexpress.load.family.steps import FromFamily
from modelexpress.load.outcomes import NeedsStorage, Pulled, Wanted
from modelexpress.load.status import Status
from modelexpress.load.storage_claim import StorageClaim, owner_name
from modelexpress.load.target import Agreement, Target
from modelexpress.load.vote import Ballot, Verdict
from modelexpress.model.weights import Weights
from modelexpress.pull.find import Finder
from modelexpress.pull.loop import Pull
from modelexpress.pull.peer_client import Source
from modelexpress.pull.progress import Receipts
from modelexpress.registry.client.catalog import near_miss
from modelexpress.serve.parts import of_same_bytes
from modelexpress.serve.share import Shard, new_name
from modelexpress.swarm.waiter import Next
from modelexpress.text import plain
from modelexpress.threads import DaemonExecutor
from modelexpress.transport.nixl.reach import host_label
from modelexpress.wire import peer_pb2
from modelexpress.wire.swarm_pb2 import ClaimRequest

# A fleet whose members cannot reach each other must not read storage one replica after another.
_MOST_VAIN_PULLS = 3
_LARGE_BYTES = 10**9


def from_peers(target: Target, status: Status, nbytes: int) -> Pulled | NeedsStorage:
    """`nbytes` is the size of the weights, or 0 if that is not known before they are built."""
    named: list[Wanted] = []
    try:
        Agreement(target).on(lambda: named.append(Wanted(*target.identify())))
    except LoadError as error:
        # If only another rank has failed, this one can still share what it reads from storage.
        return NeedsStorage(named[0] if named else None, _one_line(str(error)), error.kind)
    return _Attempt(target, named[0], status, nbytes).run()


class _Attempt:
    """Holds what outlives one pull: the model that was built, and the pieces that are already verified."""

    def __init__(self, target: Target, wanted: Wanted, status: Status, nbytes: int) -> None:
        self._target, self._wanted, self._agree = target, wanted, Agreement(target)
        self._status, worker, name = status, wanted.worker, new_name()
        self._finder = Finder(worker.registry, wanted.identity, wanted.rank, worker.trust)
        own_name = owner_name(worker, name)
        request = ClaimRequest(
            mx_source_id=wanted.identity.mx_source_id,
            owner=target.vote(Ballot(Verdict.GO, own_name if target.is_leader else "")).text,
            action=ClaimRequest.TAKE
            if target.can_read_storage and not worker.settings.require_peers
            else ClaimRequest.WATCH,
            is_large=nbytes >= _LARGE_BYTES or not worker.device.is_host,
        )
        self._claim = StorageClaim(worker, request, target.is_leader, status.waiting)
        status.begin(wanted, name, request.owner)
        self._wanted = wanted = dataclasses.replace(wanted, replica=request.owner.partition("@")[0])
        family = family_of(wanted.identity)
        self._family = FromFamily(target, target.family, wanted, family, status) if target.family and family else None
        self._family_failure: LoadError | None = None
        self._weights: Weights | None = None
        self._receipts: Receipts = {}
        self._pulled: Pulled | None = None  # This rank may finish while another still needs a new source.
        self._transfer_seconds = 0.0
        self._refused_at_first = 0
        self._is_large = request.is_large

    def run(self) -> Pulled | NeedsStorage:
        try:
            try:
                return self._pull_or_wait()
            except LoadError as error:
                reason, kind = str(error), error.kind
            # This is outside the handler, whose traceback would keep the first model alive beside the second.
            claim = self._claim if self._claim.is_ours else None
            if claim:
                claim.start_renewing()
            if self._family_failure:
                reason, kind = f"{reason}; {self._family_failure}", "other_layout" if kind == "no_source" else kind
            if kind == "no_source" and (miss := self._near_miss()):
                reason, kind = f"{reason}; {miss}", "near_miss"
            self._free_the_model()
            return NeedsStorage(self._wanted, _one_line(reason), kind, claim)
        except BaseException:
            self._claim.release()
            self._free_the_model()
            raise

    def _pull_or_wait(self) -> Pulled:
        """Raises LoadError, on every rank at once, when storage is the way."""
        vain_pulls, gave_up = 0, False
        # Before a large model is given up on, the sources that have failed get one more search.
        may_retry, is_retry = self._is_large, False
        while True:
            had, has_pulled = len(self._receipts), False
            try:
                sources = self._agree.on(functools.partial(self._find, is_retry))
                self._claim.release()
                sources = self._agree.on(functools.partial(self._build_and_compare_layouts, sources))
                has_pulled = True
                pulled = self._agree.on(functools.partial(self._pull, sources))
                self._agree.on(functools.partial(pulled.adopt, self._target))
                return pulled
            except NoSourceError as error:
                reason, kind = str(error), error.kind
            if has_pulled and not self._agree.any_rank(len(self._receipts) > had):
                vain_pulls += 1
            # If we hold the claim, we have searched again since winning it and found nothing.
            is_last_try = self._claim.is_ours or vain_pulls == _MOST_VAIN_PULLS
            if from_family := self._from_other_layouts(is_last_try):
                return from_family
            if is_last_try:
                raise _no_peers(reason, kind, gave_up)
            step, gave_up = self._wait_for_a_source_or_the_claim(reason)
            is_retry = may_retry and step in (Next.OURS, Next.ALONE)
            may_retry &= not is_retry
            if step in (Next.ALONE, Next.OVERDUE) and not is_retry:
                if from_family := self._from_other_layouts(is_last_try=True):
                    return from_family
                raise _no_peers(reason, kind, gave_up)

    def _from_other_layouts(self, is_last_try: bool) -> Pulled | None:
        """Resharding cannot be relayed, so it waits for the claim as a storage load does, and the others copy it."""
        family, failure = self._family, self._family_failure
        if not family or (failure and not isinstance(failure, NoSourceError)):
            return None
        try:
            # What we have built and pulled for our own layout is kept for as long as a source of it may yet appear.
            if not is_last_try and self._agree.any_rank(self._weights is not None):
                return None
            if not self._agree.any_rank(self._agree.on(family.is_listed)):
                return None
            self._free_the_model()
            self._receipts.clear()
            try:
                pulled = family.pull(may_reshard=is_last_try)
            except NoSourceError:
                if not is_last_try and self._agree.any_rank(not self._claim.may_be_taken) and family.needs_no_storage():
                    self._claim.allow_taking()
                raise
        except LoadError as error:
            self._family_failure = error.with_traceback(None)
            return None
        pulled.claim = self._claim if self._claim.is_ours else None
        return pulled

    def _find(self, is_retry: bool) -> list[Source]:
        self._wanted.worker.require_open()
        try:
            if self._pulled:
                return []
            return self._finder.find_again() if is_retry and self._finder.failures else self._finder.find()
        except OutageError as error:  # The wait for the claim decides how long an outage may last.
            raise NoSourceError(str(error), kind=error.kind) from None

    def _build_and_compare_layouts(self, sources: list[Source]) -> list[Source]:
        if self._pulled:
            return []
        self._weights = self._weights or self._target.prepare(sources[0].description.hints)
        return self._finder.with_same_layout(sources, self._weights)

    def _pull(self, sources: list[Source]) -> Pulled:
        """Two storage loads may differ in padding, so one pull combines only the sources of one manifest."""
        wanted, weights, failures = self._wanted, self._weights, self._finder.failures
        for first in {source.manifest.id: source for source in sources}.values():
            if self._pulled or not weights:
                break
            manifest = first.manifest
            shard = Shard(wanted.identity, wanted.rank, weights, manifest, dict(first.description.hints))
            alike = [source for source in sources if source.manifest.id == manifest.id]
            pull = Pull(shard, alike, self._receipts, failures, wanted.worker)
            parts = DaemonExecutor().submit(self._parts_of, alike, weights)
            self._status.pulling(pull)
            is_complete, relay = pull.run()
            self._transfer_seconds += pull.transfer_seconds
            if is_complete:
                self._pulled = Pulled(wanted, weights, manifest, relay, self._receipts, self._transfer_seconds)
                self._pulled.parts = parts.result()
        if not self._pulled:
            raise self._finder.nothing_left() if failures else NoSourceError("no source sent more pieces")
        return self._pulled

    def _parts_of(self, sources: list[Source], weights: Weights) -> peer_pb2.Parts | None:
        """A copy has not seen a checkpoint, so it offers its parts to other layouts as its source does."""
        for source in sources[:2] if self._family else ():
            with contextlib.suppress(SourceError):
                if listed := of_same_bytes(source.parts(outline=True), weights.pieces.parts, source.manifest):
                    return listed
        return None

    def _wait_for_a_source_or_the_claim(self, reason: str) -> tuple[Next, bool]:
        """Returns what to do next, and whether we have given up on a replica that was still reading storage."""
        target, claim = self._target, self._claim
        self._agree.on(lambda: self._stop_if_waiting_is_vain(reason))
        # A worker that keeps to its own host neither waits for other hosts nor makes them wait.
        place = f" on {host_label()}" if self._wanted.worker.settings.is_closed else ""
        scope = self._agree.on_text(lambda: target.claim_scope(was_refused=bool(self._finder.refused)) + place)
        answer = self._agree.on_text(lambda: claim.wait(scope) if target.is_leader else "")
        return claim.follow(scope, answer)

    def _stop_if_waiting_is_vain(self, reason: str) -> None:
        """A model that loading reshapes is refused whoever loads it, and its replicas would load one by one."""
        if refused := self._finder.refused_storage_loads():
            self._refused_at_first = self._refused_at_first or refused
            if refused > self._refused_at_first:
                raise LoadError(reason, kind="layout")

    def _near_miss(self) -> str:
        with contextlib.suppress(ModelExpressError):
            return self._target.attempt(lambda: near_miss(self._wanted.worker.registry, self._wanted.identity))
        return ""

    def _free_the_model(self) -> None:
        self._status.waiting("")  # So that it lets go of the last pull.
        if self._pulled and self._pulled.relay:
            self._pulled.relay.withdraw()
        if self._weights:
            self._weights.release()
        self._pulled = self._weights = None
        self._target.discard()


def _no_peers(reason: str, kind: str, gave_up: bool) -> LoadError:
    late = "the replica that is reading storage took longer than MX_WAIT_TIMEOUT"
    return LoadError(f"{reason}; {late}", kind="timeout") if gave_up else LoadError(reason, kind=kind)


def _one_line(text: str) -> str:
    return plain(" ".join(text.split()))
