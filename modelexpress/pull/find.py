"""Finds the live sources of one shard."""

import functools
import random
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import NoSourceError, OutageError, SourceError, UnprovenError
from modelexpress.identity.checkpoint.revision import advice
from modelexpress.identity.source import SourceIdentity
from modelexpress.pieces.store import PieceStore
from modelexpress.pull.peer_client import ANSWER_SECONDS, Source
from modelexpress.registry import labels
from modelexpress.registry.client.catalog import endpoint_of
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.client.trust import Trust
from modelexpress.registry.convert import to_wire
from modelexpress.settings import Settings
from modelexpress.threads import DaemonExecutor
from modelexpress.transport.nixl.reach import host_label

_ASKED_AT_ONCE = 8
_LISTED_AT_FIRST = 16
_STRAGGLER_SECONDS = 0.05
_GIVE_UP_SECONDS = 3
# A source that is listed but silent may only be busy, as while its engine compiles.
_SILENCE_SECONDS = 15


class Finder:
    """Remembers the sources that have failed this load, and why."""

    def __init__(self, registry: Connection, identity: SourceIdentity, rank: int, trust: Trust) -> None:
        self.failures: dict[str, str] = {}
        self.refused: dict[str, str] = {}  # By manifest id: why its layout is not ours.
        self._of_other_layout: set[str] = set()  # The workers that have those manifests.
        self._storage_loads: set[str] = set()  # The listed workers that read storage.
        self._endpoints: dict[str, str] = {}
        self._holders_here: set[str] = set()
        self._registry, self._identity, self._rank, self._trust = registry, identity, rank, trust

    def find(self) -> list[Source]:
        """The sources that were heard from last nearly always do, so the whole list is a second resort."""
        for limit in (_LISTED_AT_FIRST, None):
            listed, deadline = self.listed(limit), time.monotonic() + _GIVE_UP_SECONDS
            while (untried := [name for name in listed if name not in self.failures]) and time.monotonic() < deadline:
                if sources := self._ask(untried[:_ASKED_AT_ONCE]):
                    return sorted(sources, key=lambda source: source.worker_id not in self._holders_here)
            if untried or len(listed) < _LISTED_AT_FIRST:
                break
        raise self.nothing_left()

    def find_again(self) -> list[Source]:
        """Gives the sources that have failed a second chance, and those that are silent some time."""
        deadline, before = time.monotonic() + _SILENCE_SECONDS, dict(self.failures)
        while True:
            began = time.monotonic()
            for name in self.failures.keys() - self._of_other_layout:
                del self.failures[name]
            try:
                return self.find()
            except (NoSourceError, OutageError):
                self.failures.update(before)
                if not began + ANSWER_SECONDS <= time.monotonic() < deadline:
                    raise self.nothing_left() from None

    def with_same_layout(self, sources: list[Source], weights: PieceStore) -> list[Source]:
        refused: dict[str, str] = {}  # By layout digest, so that each layout is fetched once.
        for source in sources:
            digest = source.manifest.layout_digest
            try:
                if digest in refused:
                    raise SourceError(refused[digest])
                source.check_layout(weights)
            except SourceError as error:
                self.failures[source.worker_id] = str(error)
                if digest != weights.layout.digest:
                    refused[digest] = self.refused[source.manifest.id] = str(error)
                    self._of_other_layout.add(source.worker_id)
        if kept := [source for source in sources if source.worker_id not in self.failures]:
            return kept
        raise self.nothing_left()

    def refused_storage_loads(self) -> int:
        return len(self._storage_loads & self._of_other_layout)

    def nothing_left(self) -> NoSourceError:
        failures = [f"source {worker_id}: {why}" for worker_id, why in self.failures.items()]
        if len(failures) > 3:
            failures[3:] = [f"and {len(failures) - 3} more"]
        if failures:
            return NoSourceError("; ".join(failures), kind="layout" if self.refused else "source_failed")
        none = ["no source has this id and rank", advice(self._identity.revision)]
        return NoSourceError("; ".join(filter(None, none)), kind="no_source")

    def listed(self, limit: int | None = _LISTED_AT_FIRST) -> list[str]:
        """In an order that spreads a fleet's questions, and reaches every manifest before any a second time."""
        request = pb.ListSourcesRequest(
            identity=to_wire(self._identity),
            status_filter=pb.SOURCE_STATUS_READY,
            worker_rank_filter=self._rank,
            limit=limit,
        )
        listing = self._registry.call("ListSources", request)
        refs = [ref for ref in listing.instances if ref.worker_rank == self._rank]
        self._endpoints |= {ref.worker_id: ref.topology.get(labels.ENDPOINT, "") for ref in refs}
        self._storage_loads |= {ref.worker_id for ref in refs if ref.topology.get(labels.ORIGIN) == "storage"}
        self._holders_here |= {ref.worker_id for ref in refs if is_holder_here(ref)}
        for ref in refs:
            if why := self.refused.get(ref.topology.get(labels.MANIFEST, "")):
                self.failures.setdefault(ref.worker_id, why)
                self._of_other_layout.add(ref.worker_id)
        random.Random().shuffle(refs)
        refs.sort(key=is_holder_here, reverse=True)
        seen: Counter[str] = Counter()
        places = {}
        for ref in living_first(refs, self._trust.settings):
            seen[manifest := ref.topology.get(labels.MANIFEST, "")] += 1
            places[ref.worker_id] = seen[manifest]
        return sorted(places, key=places.__getitem__)

    def _ask(self, worker_ids: list[str]) -> list[Source]:
        ask = functools.partial(reach, self._registry, self._identity, self._rank, trust=self._trust)
        asked = {DaemonExecutor().submit(ask, name, endpoint=self._endpoints[name]): name for name in worker_ids}
        sources: list[Source] = []
        deadline: float | None = None
        outage = ""
        while asked:
            done, _ = wait(asked, None if deadline is None else max(deadline - time.monotonic(), 0), FIRST_COMPLETED)
            if not done:
                break
            for future in done:
                worker_id = asked.pop(future)
                try:
                    sources.append(future.result())
                    deadline = deadline or time.monotonic() + _STRAGGLER_SECONDS
                except UnprovenError as error:
                    outage = f"source {worker_id}: {error}"
                except SourceError as error:
                    self.failures[worker_id] = str(error)
        if outage and not sources:
            raise OutageError(outage)
        return sources


def is_holder_here(ref: pb.SourceInstanceRef) -> bool:
    return labels.HOLDER in ref.topology and ref.topology.get("host") == host_label()


def living_first(refs: Sequence[pb.SourceInstanceRef], settings: Settings) -> list[pb.SourceInstanceRef]:
    """A worker that has missed heartbeats is listed for a while yet, but is most likely dead."""
    recent = max((ref.updated_at for ref in refs), default=0) - 2000 * settings.heartbeat_interval_secs
    return sorted(refs, key=lambda ref: ref.updated_at < recent)


def reach(
    registry: Connection, identity: SourceIdentity, rank: int, worker_id: str, trust: Trust, endpoint: str = ""
) -> Source:
    source = Source(worker_id, endpoint or endpoint_of(registry, identity.mx_source_id, worker_id), trust)
    # The registry is only a directory: the source's own word decides.
    source.check_identity(identity, rank)
    return source
