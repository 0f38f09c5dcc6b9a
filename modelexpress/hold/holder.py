"""The holder's main loop: look at the registry, pull what is lacking, and keep the rest on offer."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence

from modelexpress import p2p_pb2 as pb
from modelexpress.caches.trust import is_code, require_guard, trust_for
from modelexpress.errors import DiskError, ModelExpressError, RegistryError, SourceError
from modelexpress.hold.copy import Copy, Key
from modelexpress.hold.folder import Folder
from modelexpress.hold.offers import Offers
from modelexpress.hold.wants import Starts, Want, file_count, fullest, is_replica, wants
from modelexpress.pull.find import living_first
from modelexpress.pull.loop import Pull
from modelexpress.pull.peer_client import PeerClient
from modelexpress.refit.names import Publication
from modelexpress.registry import labels
from modelexpress.registry.client import catalog
from modelexpress.serve import metrics
from modelexpress.serve.share import Share
from modelexpress.serve.worker import Worker
from modelexpress.text import plain, size_text
from modelexpress.wire.swarm_pb2 import LoadStatus, OverviewRequest

log = logging.getLogger(__name__)

_LOOK_SECONDS, _LONGEST_DELAY = 0.5, 300
# All holders together ask the registry for about this many records a second.
_RECORDS_A_SECOND = 5000
# A fleet that never stops growing must not keep its holders empty.
_LONGEST_COURTESY = 120
_SOURCES_TRIED = 3


class Holder:
    def __init__(self, folder: Folder, worker: Worker, models: Sequence[str], *, keeps_versions: bool) -> None:
        self._folder, self._worker, self._models, self._keeps_versions = folder, worker, models, keeps_versions
        self._offers, self._starts = Offers(folder, worker, models), Starts()
        self._retries: dict[Key, tuple[float, float]] = {}  # When to try again, and the delay before that.
        self._wanted_since: dict[Key, float] = {}
        self._unwanted: set[str] = set()  # The ids of refit versions.
        self._said: set[str] = set()

    def run(self, stop: threading.Event) -> None:
        look_at = 0.0
        while not stop.is_set():
            with contextlib.suppress(OSError):  # The next look reports a folder that cannot be reached.
                for copy in self._folder.over_the_limit():
                    self._evict(copy)
            problems = self._offers.refresh()
            if time.monotonic() >= look_at:
                try:
                    listed = self._list()
                    problems += self._pull_what_is_lacking(listed, stop)
                except (RegistryError, OSError) as error:
                    listed, problems = [], [*problems, f"waiting: {error}"]
                look_at = time.monotonic() + _delay(listed)
                self._say(problems)
            metrics.HELD_BYTES.set(self._folder.nbytes)
            stop.wait(_LOOK_SECONDS)

    def _list(self) -> list[pb.SourceInstanceRef]:
        registry, ready = self._worker.registry, pb.SOURCE_STATUS_READY
        by_model = [catalog.listed(registry, model_name_filter=model, status_filter=ready) for model in self._models]
        self._unwanted &= {source_id for by_id in by_model for source_id in by_id}
        return [ref for by_id in by_model for refs in by_id.values() for ref in refs]

    def _pull_what_is_lacking(self, listed: list[pb.SourceInstanceRef], stop: threading.Event) -> list[str]:
        started, now = self._starts.note(listed, time.time()), time.monotonic()
        for copy in self._folder.copies:
            copy.use(self._starts.last.get(copy.key.source_id, 0))
        for copy in self._folder.surplus_adapters(self._starts.last):
            self._evict(copy)
        whole = [copy for copy in self._folder.copies if copy.is_whole]
        best = fullest(listed, {copy.key: file_count(copy.record.notes) for copy in whole})
        lacking = wants(best, [(copy.key, copy.manifest.id) for copy in whole])
        lacking = [want for want in lacking if want.key.source_id not in self._unwanted]
        self._offers.look_again({want.key for want in lacking})
        self._wanted_since = {want.key: self._wanted_since.get(want.key, now) for want in lacking}
        self._retries = {k: v for k, v in self._retries.items() if k in self._wanted_since and k[0] not in started}
        metrics.HELD_LACKING.set(len(lacking))
        metrics.HELD_LIMIT.set(self._folder.limit())
        for want in lacking:
            due, delay = self._retries.get(want.key, (0, _LOOK_SECONDS))
            if stop.is_set() or time.monotonic() < due or self._gives_way(want):
                continue
            try:
                self._copy(want)
            except (ModelExpressError, OSError) as error:
                self._retries[want.key] = time.monotonic() + delay, min(2 * delay, _LONGEST_DELAY)
                metrics.HELD["failed"].inc()
                name = f"{want.sources[0].model_name} {want.key.source_id} rank {want.key.rank}"
                if not stop.is_set():
                    log.warning("not holding %s for now: %s", plain(name), plain(str(error)))
        served = {ref.model_name for ref in listed}
        return [
            f"waiting: the registry lists no {model}. `modelexpress sources` shows the names that it has."
            for model in self._models
            if model not in served
        ]

    def _gives_way(self, want: Want) -> bool:
        """Replicas that are starting come first."""
        if time.monotonic() - self._wanted_since[want.key] > _LONGEST_COURTESY:
            return False
        overview = self._worker.registry.call_swarm("Overview", OverviewRequest())
        loads = overview.loads if overview else ()
        return any(load.mx_source_id == want.key.source_id and load.state == LoadStatus.PULLING for load in loads)

    def _copy(self, want: Want) -> None:
        started, (copy, clients) = time.monotonic(), self._describe(want)
        if Publication.of(copy.identity.revision) and not self._keeps_versions:
            self._unwanted.add(want.key.source_id)
            return
        if is_code(copy.identity):
            require_guard(self._worker)
        copy.used = used = self._starts.last.get(want.key.source_id, 0)
        for other in self._folder.in_the_way_of(copy):
            self._evict(other)
        self._folder.add(copy)
        self._offers.publish(copy, self._fill(copy, clients))
        copy.used = 0  # Writing has changed the folder's time.
        copy.use(used or 1)
        for other in [other for other in self._folder.copies if other is not copy and self._supersedes(copy, other)]:
            self._offers.delete(other)
        metrics.HELD["stored"].inc()
        metrics.HELD_LACKING.dec()
        size, seconds = size_text(copy.nbytes), time.monotonic() - started
        log.info("holding %s: %s, pulled in %.1f s", plain(str(copy)), size, seconds)

    def _describe(self, want: Want) -> tuple[Copy, list[PeerClient]]:
        """The newest replicas come first, since the experts of older ones may have moved."""
        worker, failures = self._worker, []
        refs = sorted(want.sources, key=lambda ref: (not is_replica(ref), ref.topology.get(labels.SINCE)), reverse=True)
        refs = living_first(refs, worker.settings)[:_SOURCES_TRIED]
        for number, ref in enumerate(refs):
            try:
                copy = Copy(self._folder.path, self._client(ref).record())
                # The registry is only a directory: the source's own word decides.
                if (copy.key, copy.manifest.id, copy.identity.model_name) != (*want[:2], ref.model_name):
                    raise SourceError("it holds another shard than its record says")
                if copy.record.parts.version > 1:
                    raise SourceError("its experts have moved")
                trust = trust_for(copy.identity, worker)
                trust.require(self._client(ref).address.host)
                return copy, [PeerClient(r.worker_id, self._client(r).endpoint, trust) for r in refs[number:]]
            except SourceError as error:
                failures.append(f"source {ref.worker_id}: {error}")
        raise SourceError("; ".join(failures))

    def _client(self, ref: pb.SourceInstanceRef) -> PeerClient:
        return PeerClient(ref.worker_id, ref.topology.get(labels.ENDPOINT, ""), self._worker.trust)

    def _fill(self, copy: Copy, clients: list[PeerClient]) -> Share:
        """After a failure, the pieces that have arrived stay for the next try."""
        relay, failures, shard = None, dict[str, str](), self._offers.shard(copy)
        try:
            receipts = copy.open_to_fill(self._offers.on_damage(copy))
            pull = Pull(shard, clients, receipts, failures, self._worker, trust_for(copy.identity, self._worker))
            is_complete, relay = pull.run()
            if not is_complete:
                raise SourceError("; ".join(f"source {n}: {why}" for n, why in failures.items()) or "its sources left")
            copy.make_whole()
            return relay or Share(shard, self._worker)
        except BaseException as error:
            if relay:
                relay.withdraw()
            copy.close()
            if isinstance(error, OSError | DiskError):  # A full disk needs the space back.
                self._folder.remove(copy)
            raise

    def _evict(self, copy: Copy) -> None:
        log.info("dropping %s to make room: it is the least recently used", plain(str(copy)))
        metrics.HELD["evicted"].inc()
        self._offers.delete(copy)

    def _say(self, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self._said:
                log.warning("%s", plain(problem))
        self._said = set(problems)

    def _supersedes(self, new: Copy, old: Copy) -> bool:
        """Of a run, only the newest whole version is kept, and one that is arriving."""
        ours, theirs = Publication.of(new.identity.revision), Publication.of(old.identity.revision)
        is_same_model = new.identity.model_name == old.identity.model_name
        if ours and theirs and is_same_model and ours.run == theirs.run and theirs.published_ms < ours.published_ms:
            return self._folder.has_every_rank_of(new) or not self._folder.has_every_rank_of(old)
        return new.key.covers(old.key) and file_count(new.record.notes) >= file_count(old.record.notes)


def _delay(listed: Sequence[pb.SourceInstanceRef]) -> float:
    holders = {ref.topology.get(labels.ENDPOINT) for ref in listed if not is_replica(ref)}
    return min(len(listed) * max(len(holders), 1) / _RECORDS_A_SECOND, _LONGEST_DELAY)
