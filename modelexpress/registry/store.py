"""Where the registry keeps its records. They are soft state: workers publish again if they are lost."""

from collections import defaultdict
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from modelexpress import p2p_pb2
from modelexpress.errors import SettingsError
from modelexpress.swarm.board import Board
from modelexpress.swarm.claim import Claim


class Key(NamedTuple):
    source_id: str
    worker_id: str
    rank: int


@dataclass(frozen=True)
class Beat:
    """All that a heartbeat writes. It is apart from the metadata, which may list thousands of tensors."""

    status: p2p_pb2.SourceStatus.ValueType
    at_ms: int
    load: float | None = None


@dataclass(frozen=True)
class Record:
    key: Key
    identity: p2p_pb2.SourceIdentity
    worker: p2p_pb2.WorkerMetadata
    beat: Beat


class Store(Protocol):
    async def put(self, record: Record) -> None: ...

    async def beat(self, key: Key, beat: Beat) -> bool:
        """False if there is no such record."""

    async def records(self, source_id: str | None) -> list[Record]:
        """The records of one source id, or all of them."""

    async def delete_older(self, at_ms: int) -> None: ...

    def board(self, name: str) -> AbstractAsyncContextManager[Board]:
        """For one caller at a time to read and change."""

    def claim(self, name: str) -> AbstractAsyncContextManager[Claim]:
        """Likewise."""

    async def forget_swarms(self, now: float) -> None:
        """Drops the boards and claims that nobody uses."""


class MemoryStore:
    def __init__(self) -> None:
        self._sources: dict[str, dict[Key, Record]] = {}
        self._boards: defaultdict[str, Board] = defaultdict(Board)
        self._claims: defaultdict[str, Claim] = defaultdict(Claim)

    def board(self, name: str) -> AbstractAsyncContextManager[Board]:
        return nullcontext(self._boards[name])

    def claim(self, name: str) -> AbstractAsyncContextManager[Claim]:
        return nullcontext(self._claims[name])

    async def forget_swarms(self, now: float) -> None:
        for name, board in list(self._boards.items()):
            board.expire(now)
            if not board.members:
                del self._boards[name]
        for name in [name for name, claim in self._claims.items() if claim.is_forgettable(now)]:
            del self._claims[name]

    async def put(self, record: Record) -> None:
        self._sources.setdefault(record.key.source_id, {})[record.key] = record

    async def beat(self, key: Key, beat: Beat) -> bool:
        record = self._sources.get(key.source_id, {}).get(key)
        if record:
            await self.put(replace(record, beat=beat))
        return record is not None

    async def records(self, source_id: str | None) -> list[Record]:
        groups = self._sources.values() if source_id is None else [self._sources.get(source_id, {})]
        return [record for group in groups for record in group.values()]

    async def delete_older(self, at_ms: int) -> None:
        for source_id, group in list(self._sources.items()):
            self._sources[source_id] = {key: record for key, record in group.items() if record.beat.at_ms >= at_ms}
            if not self._sources[source_id]:
                del self._sources[source_id]


def open_store(url: str) -> Store:
    if url.partition("://")[0] != "memory":
        raise SettingsError(f"there is no store for {url.partition('://')[0]!r}. The only one is memory://.")
    return MemoryStore()
