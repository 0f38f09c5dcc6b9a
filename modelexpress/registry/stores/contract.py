"""Where the registry keeps its state. It is soft: workers say it all again if it is lost."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from modelexpress import p2p_pb2
from modelexpress.registry import labels
from modelexpress.swarm.claim import Claim
from modelexpress.swarm.members import Member, SwarmMembers

T = TypeVar("T")


class Beat(NamedTuple):
    """All that a heartbeat writes. It is apart from the record, which may list thousands of tensors."""

    status: p2p_pb2.SourceStatus.ValueType
    at_ms: int
    load: float | None = None


class Entry(NamedTuple):
    """What a listing shows of a record."""

    ref: p2p_pb2.SourceInstanceRef
    beat: Beat

    @property
    def key(self) -> str:
        return record_key(self.ref.mx_source_id, self.ref.worker_rank, self.ref.worker_id)

    @property
    def indexes(self) -> list[str]:
        ref, family = self.ref, self.ref.topology.get(labels.FAMILY)
        return [
            Index.ALL,
            Index.model(ref.model_name),
            Index.source(ref.mx_source_id),
            # A family's identity has no parallel sizes, so listing by it finds the workers of all its layouts.
            *([Index.source(family)] if family and family != ref.mx_source_id else []),
            Index.shard(ref.mx_source_id, ref.worker_rank),
            Index.worker(ref.mx_source_id, ref.worker_id),
        ]


def record_key(source_id: str, rank: int, worker_id: str) -> str:
    return f"{source_id}/{rank}/{worker_id}"


class Index:
    """Names of sets of records. Each is kept in heartbeat order, so a lookup costs what it returns."""

    ALL = "all"

    @staticmethod
    def model(name: str) -> str:
        return f"model/{name.lower()}"

    @staticmethod
    def source(source_id: str) -> str:
        return f"source/{source_id}"

    @staticmethod
    def shard(source_id: str, rank: int) -> str:
        return f"shard/{source_id}/{rank}"

    @staticmethod
    def worker(source_id: str, worker_id: str) -> str:
        return f"worker/{source_id}/{worker_id}"


class Store(Protocol):
    """Any call may raise StoreError. tests/registry/test_store.py holds each store to this."""

    def now(self) -> float:
        """The time by which all registries on this store go."""

    async def check(self) -> None:
        """Raises unless the store takes writes."""

    async def is_recovering(self) -> bool:
        """Whether it has just lost its data under a running registry, so that it may not list every source yet."""

    async def secret(self, proposal: bytes) -> bytes:
        """The same for all registries on this store: the first that was proposed."""

    async def close(self) -> None: ...

    async def put(self, entry: Entry, record: bytes) -> bool:
        """False if the record is new and the store is full."""

    async def beat(self, key: str, beat: Beat) -> bool:
        """False if there is no such record."""

    async def newest(self, index: str, count: int) -> list[Entry]: ...

    async def record(self, key: str) -> bytes | None: ...

    async def count(self) -> int: ...

    async def delete_older(self, at_ms: int) -> None: ...

    async def membership(self, swarm: str) -> SwarmMembers:
        """What is known of a swarm now. Changes to it last only if they are also made with the calls below."""

    async def join(self, swarm: str, member: Member) -> bool:
        """Adds or replaces a member. False if it is new and the store is full."""

    async def leave(self, swarm: str, worker_id: str) -> None: ...

    async def report(self, swarm: str, worker_id: str) -> None: ...

    async def change_claim(self, name: str, change: Callable[[Claim], T]) -> T:
        """Atomic across all registries. `change` may be called again, on a newer claim."""

    async def put_load(self, name: str, status: bytes, until: float) -> None:
        """A full store leaves a new load out, since loads are only for display."""

    async def loads(self) -> list[bytes]:
        """Those whose time has not run out."""

    async def count_loads(self) -> int: ...

    async def forget_swarms(self) -> None:
        """Drops the members, claims and loads that have expired."""
