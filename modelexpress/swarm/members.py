"""The registry's view of one swarm: the workers that hold, or are pulling, one manifest of one shard."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

HOLDER = "modelexpress.holder"  # A label in the place of a holder's members.
MOST_UPSTREAMS = 6
MOST_READERS = 8
_MOST_READERS_BESIDE_A_HOLDER = 2
# Upstreams are handed out over several calls. Given all at once, they could only be earlier arrivals, and the
# upload of the last to arrive would go unused.
_RELAYS_PER_CALL = 2
SUSPECT_SECONDS = 60
# A call must stay cheap in a swarm of thousands, so it looks at samples and seldom at every member.
_SAMPLE = 24
_EXPIRY_INTERVAL = 0.25


@dataclass(frozen=True)
class Member:
    worker_id: str
    endpoint: str = ""  # Empty if it cannot serve.
    complete: bool = False
    place: Mapping[str, str] = field(default_factory=dict)  # Labels such as its host and rack.
    upstreams: frozenset[str] = frozenset()
    expires: float = float("inf")

    @property
    def is_holder(self) -> bool:
        return HOLDER in self.place


class SwarmMembers:
    """Each call restates all that is known of its caller, so a registry that restarts soon knows it again."""

    def __init__(self, seed: int | None = None) -> None:
        self.members: dict[str, Member] = {}
        self._upstreams: dict[str, frozenset[str]] = {}
        self._readers: Counter[str] = Counter()
        self._suspect_until: dict[str, float] = {}
        self._complete: set[str] = set()
        self._labelled: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self._expired_at = float("-inf")
        self._random = random.Random(seed)

    def update(self, member: Member) -> None:
        self._unindex(member.worker_id)
        self.members[member.worker_id] = member
        if member.complete:
            self._complete.add(member.worker_id)
        for label in member.place.items():
            self._labelled[label][member.worker_id] = None
        self._link(member.worker_id, member.upstreams)

    def remove(self, worker_id: str) -> None:
        self._unindex(worker_id)
        self._link(worker_id, frozenset())
        for table in (self.members, self._upstreams, self._suspect_until):
            table.pop(worker_id, None)

    def _unindex(self, worker_id: str) -> None:
        self._complete.discard(worker_id)
        for label in self.members[worker_id].place.items() if worker_id in self.members else ():
            del self._labelled[label][worker_id]
            if not self._labelled[label]:
                del self._labelled[label]

    def expire(self, now: float) -> None:
        if abs(now - self._expired_at) < _EXPIRY_INTERVAL:
            return
        self._expired_at = now
        for member in [member for member in self.members.values() if member.expires < now]:
            self.remove(member.worker_id)

    def report(self, worker_id: str, now: float) -> None:
        """A report may be the reader's own fault, so it makes a source a last resort and does not ban it."""
        if worker_id in self.members:
            self._suspect_until[worker_id] = now + SUSPECT_SECONDS

    def count_complete(self, avoid: Collection[str], now: float) -> int:
        suspects = [name for name, until in self._suspect_until.items() if until > now]
        return len(self._complete) - len(self._complete.intersection([*avoid, *suspects]))

    def assign(self, worker_id: str, avoid: Collection[str], now: float, *, is_slow: bool = False) -> list[Member]:
        """More upstreams for a member, which take reader slots until its next update says otherwise."""
        reader = self.members[worker_id]
        added: list[Member] = []
        if not is_slow and (holder := self._holder_beside(reader, avoid)):
            added = [] if holder.worker_id in reader.upstreams else [holder][: MOST_UPSTREAMS - len(reader.upstreams)]
        elif len(reader.upstreams) < MOST_UPSTREAMS:
            for member in self._candidates(reader, avoid, now):
                added.append(member)
                if len(reader.upstreams) + len(added) == MOST_UPSTREAMS:
                    break
        self._link(worker_id, reader.upstreams | {member.worker_id for member in added})
        return added

    def _holder_beside(self, reader: Member, avoid: Collection[str]) -> Member | None:
        """A whole copy on the reader's own host serves alone, so that no live replica gets the reader."""
        holders = self._labelled.get((HOLDER, "yes"), {}).keys()
        beside = holders & self._labelled.get(("host", reader.place.get("host", "")), {}).keys()
        usable = (self.members[name] for name in sorted(beside) if name in self._complete and name not in avoid)
        return next((member for member in usable if member.endpoint), None)

    def _candidates(self, reader: Member, avoid: Collection[str], now: float) -> Iterator[Member]:
        labels = dict.fromkeys([*reader.place.items(), (HOLDER, "yes")])
        pools = [sorted(self._complete), list(self.members), *(list(self._labelled.get(x, ())) for x in labels)]
        names = dict.fromkeys(name for pool in pools for name in self._random.sample(pool, min(_SAMPLE, len(pool))))
        usable = [m for name in names if (m := self.members[name]).endpoint and m is not reader and name not in avoid]
        last_resort = not self.count_complete(avoid, now)
        trusted = [
            m for m in usable if self._suspect_until.get(m.worker_id, now) <= now or (m.complete and last_resort)
        ]
        free = [m for m in trusted if self._has_room(m, reader) and m.worker_id not in reader.upstreams]
        self._random.shuffle(free)
        free.sort(key=lambda member: (not member.is_holder, self._readers[member.worker_id]))

        def nearest_first(members: list[Member]) -> list[Member]:
            return (
                sorted(members, key=lambda member: _distance(reader.place, member.place)) if reader.place else members
            )

        yield from nearest_first([member for member in free if member.complete])
        relays = [member for member in free if not member.complete]
        for number in range(len(reader.upstreams), len(reader.upstreams) + min(_RELAYS_PER_CALL, len(relays))):
            # Every second relay is chosen from anywhere, or a rack's peers would only have each other.
            chosen = (relays if number % 2 else nearest_first(relays))[0]
            relays.remove(chosen)
            yield chosen

    def _has_room(self, source: Member, reader: Member) -> bool:
        """Nobody waits for a holder's pull, so holders leave most of a replica's slots to targets."""
        most = _MOST_READERS_BESIDE_A_HOLDER if reader.is_holder and not source.is_holder else MOST_READERS
        return self._readers[source.worker_id] < most

    def _link(self, worker_id: str, upstreams: frozenset[str]) -> None:
        before, self._upstreams[worker_id] = self._upstreams.get(worker_id, frozenset()), upstreams
        self._readers.update(upstreams - before)
        for name in before - upstreams:
            self._readers[name] -= 1
            if not self._readers[name]:
                del self._readers[name]


def drop_empty(memberships: dict[str, SwarmMembers], now: float) -> None:
    for name, membership in list(memberships.items()):
        membership.expire(now)
        if not membership.members:
            del memberships[name]


def _distance(ours: Mapping[str, str], theirs: Mapping[str, str]) -> tuple[bool, int]:
    """The same host first, then the most labels in common."""
    shared = ours.items() & theirs.items()
    return ("host", ours.get("host")) not in shared, -len(shared)
