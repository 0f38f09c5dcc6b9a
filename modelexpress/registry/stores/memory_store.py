"""The store of a registry that runs alone."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from modelexpress import limits
from modelexpress.registry.stores.contract import Beat, Entry, Index
from modelexpress.swarm.claim import Claim
from modelexpress.swarm.members import Member, SwarmMembers, drop_empty

T = TypeVar("T")


class MemoryStore:
    def __init__(self, most: int = limits.RECORDS, clock: Callable[[], float] = time.time) -> None:
        self._most, self._clock = most, clock
        self._loads: dict[str, tuple[bytes, float]] = {}
        self._secret = b""
        self._records: dict[str, bytes] = {}
        self._indexes: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
        self._memberships: defaultdict[str, SwarmMembers] = defaultdict(SwarmMembers)
        self._members: set[tuple[str, str]] = set()
        self._claims: defaultdict[str, Claim] = defaultdict(Claim)

    def now(self) -> float:
        return self._clock()

    async def check(self) -> None:
        pass

    async def is_recovering(self) -> bool:
        return False

    async def secret(self, proposal: bytes) -> bytes:
        self._secret = self._secret or proposal
        return self._secret

    async def close(self) -> None:
        pass

    async def put(self, entry: Entry, record: bytes) -> bool:
        if entry.key not in self._records and len(self._records) >= self._most:
            return False
        self._records[entry.key] = record
        self._move_to_end(entry.key, entry)
        return True

    async def beat(self, key: str, beat: Beat) -> bool:
        if entry := self._indexes[Index.ALL].get(key):
            self._move_to_end(key, Entry(entry.ref, beat))
        return entry is not None

    def _move_to_end(self, key: str, entry: Entry) -> None:
        for name in entry.indexes:
            index = self._indexes[name]
            index.pop(key, None)
            index[key] = entry

    async def newest(self, index: str, count: int) -> list[Entry]:
        return list(islice(reversed(self._indexes.get(index, {}).values()), count))

    async def record(self, key: str) -> bytes | None:
        return self._records.get(key)

    async def count(self) -> int:
        return len(self._records)

    async def delete_older(self, at_ms: int) -> None:
        for key, entry in [item for item in self._indexes[Index.ALL].items() if item[1].beat.at_ms < at_ms]:
            del self._records[key]
            for name in entry.indexes:
                del self._indexes[name][key]
                if not self._indexes[name]:
                    del self._indexes[name]

    async def membership(self, swarm: str) -> SwarmMembers:
        return self._memberships[swarm]

    async def join(self, swarm: str, member: Member) -> bool:
        if (swarm, member.worker_id) not in self._members and len(self._members) >= self._most:
            await self.leave(swarm, member.worker_id)
            return False
        self._members.add((swarm, member.worker_id))
        self._memberships[swarm].update(member)
        return True

    async def leave(self, swarm: str, worker_id: str) -> None:
        self._members.discard((swarm, worker_id))
        self._memberships[swarm].remove(worker_id)

    async def report(self, swarm: str, worker_id: str) -> None:
        self._memberships[swarm].report(worker_id, self.now())

    async def change_claim(self, name: str, change: Callable[[Claim], T]) -> T:
        return change(self._claims[name])

    async def put_load(self, name: str, status: bytes, until: float) -> None:
        self._loads.pop(name, None)
        if until > self.now() and len(self._loads) < self._most:
            self._loads[name] = status, until

    async def loads(self) -> list[bytes]:
        now = self.now()
        return [status for status, until in self._loads.values() if until > now]

    async def count_loads(self) -> int:
        return len(self._loads)

    async def forget_swarms(self) -> None:
        now = self.now()
        self._loads = {name: load for name, load in self._loads.items() if load[1] > now}
        drop_empty(self._memberships, now)
        self._members = {
            (swarm, worker_id) for swarm, membership in self._memberships.items() for worker_id in membership.members
        }
        for name in [name for name, claim in self._claims.items() if claim.kept_until < now]:
            del self._claims[name]
