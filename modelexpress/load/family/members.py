"""Finds the workers of a family, and asks them which parts they hold."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from google.protobuf.message import DecodeError

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import IdentityError, SourceError
from modelexpress.identity.family import family_of
from modelexpress.identity.source import SourceIdentity
from modelexpress.model.build.outline import Outline, unpack
from modelexpress.parts.cover import Supplier
from modelexpress.pull.find import living_first
from modelexpress.pull.peer_client import PeerClient
from modelexpress.registry import labels
from modelexpress.registry.convert import from_wire, to_wire
from modelexpress.serve.worker import Worker
from modelexpress.threads import on_each

# Enough for whole replicas of a wide layout. The whole list is a second resort.
_LISTED_AT_FIRST = 512
_GIVE_UP_SECONDS = 10

Replica = list[pb.SourceInstanceRef]


class Members:
    """Remembers those that have failed this load, and why."""

    def __init__(self, worker: Worker, family: SourceIdentity) -> None:
        self.failures: dict[str, str] = {}
        self._worker, self._family = worker, family
        self._random = random.Random()

    def listed(self, limit: int | None = _LISTED_AT_FIRST) -> list[pb.SourceInstanceRef]:
        request = pb.ListSourcesRequest(
            identity=to_wire(self._family), status_filter=pb.SOURCE_STATUS_READY, limit=limit
        )
        return list(self._worker.registry.call("ListSources", request).instances)

    def suppliers(self, is_enough: Callable[[list[Supplier]], bool]) -> list[Supplier]:
        """Asks one replica after another. A layout whose replica has answered in full has nothing more to offer."""
        found: dict[str, Supplier] = {}
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        for limit in (_LISTED_AT_FIRST, None):
            listed, answered = self.listed(limit), set[object]()
            ranks = defaultdict(set)
            for ref in listed:
                ranks[ref.mx_source_id].add(ref.worker_rank)
            for replica in self._replicas(listed):
                # Replicas on other hardware have the same id, but other layouts and other parts.
                source_id = replica[0].mx_source_id
                layout = source_id, frozenset(ref.topology.get(labels.LAYOUT) for ref in replica)
                if layout in answered or time.monotonic() > deadline:
                    continue
                workers = [(ref.worker_id, ref.topology.get(labels.ENDPOINT, "")) for ref in replica]
                answers = self._ask_each([worker for worker in workers if worker[0] not in found])
                found |= {supplier.worker_id: supplier for supplier in answers}
                if found and is_enough(list(found.values())):
                    return list(found.values())
                is_whole = {ref.worker_rank for ref in replica if ref.worker_id in found} == ranks[source_id]
                if is_whole and labels.REPLICA in replica[0].topology:  # Ranks that joined one later have no name.
                    answered.add(layout)
            if len(listed) < _LISTED_AT_FIRST:
                break
        return list(found.values())

    def _replicas(self, listed: list[pb.SourceInstanceRef]) -> Iterator[Replica]:
        """In an order that spreads a fleet's readers, and reaches every layout before any a second time."""
        self._random.shuffle(listed)
        layouts: defaultdict[str, defaultdict[str, Replica]] = defaultdict(lambda: defaultdict(list))
        for ref in living_first(listed, self._worker.settings):
            layouts[ref.mx_source_id][ref.topology.get(labels.REPLICA, "")].append(ref)
        by_size = [sorted(replicas.values(), key=len, reverse=True) for replicas in layouts.values()]
        return (replica for one_of_each in zip_longest(*by_size) for replica in one_of_each if replica)

    def ask_again(self, suppliers: Sequence[Supplier]) -> list[Supplier]:
        """Needs no registry."""
        return self._ask_each([(supplier.worker_id, supplier.endpoint) for supplier in suppliers])

    def _ask_each(self, workers: list[tuple[str, str]]) -> list[Supplier]:
        answers = on_each(lambda worker: self._ask(*worker), [w for w in workers if w[0] not in self.failures])
        return list(filter(None, answers))

    def _ask(self, worker_id: str, endpoint: str) -> Supplier | None:
        try:
            listed = PeerClient(worker_id, endpoint, self._worker.trust).parts()
            # The registry is only a directory: the source's own word decides.
            if family_of(from_wire(pb.SourceIdentity.FromString(listed.identity))) != self._family:
                raise SourceError("it is of another family than its record says")
            return Supplier(worker_id, endpoint, listed)
        except (SourceError, DecodeError, IdentityError) as error:
            self.failures[worker_id] = str(error)
            return None

    def outline(self, suppliers: Sequence[Supplier]) -> Outline:
        """A rank may have been given only its own experts, so all the different outlines are joined."""
        calls: defaultdict[int, dict[str, tuple[str, str, list[int]]]] = defaultdict(dict)
        fetched = set()
        for supplier in suppliers:
            if supplier.listed.outline_digest not in fetched:
                try:
                    listed = PeerClient(supplier.worker_id, supplier.endpoint, self._worker.trust).parts(outline=True)
                except SourceError as error:
                    self.failures[supplier.worker_id] = str(error)
                    continue
                fetched.add(supplier.listed.outline_digest)
                for number, entries in enumerate(unpack(listed.outline)):
                    calls[number] |= {name: (name, dtype, shape) for name, dtype, shape in entries}
        return [list(entries.values()) for entries in calls.values()]
