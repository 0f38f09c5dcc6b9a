"""One-sided reads of a source's registered memory."""

import contextlib
import os
import threading
import time
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from modelexpress.errors import ConnectionLostError, SourceError
from modelexpress.pieces.fragments import Ints
from modelexpress.pieces.overlap import Overlap
from modelexpress.pieces.regions import HostMemory
from modelexpress.pieces.store import PieceStore
from modelexpress.text import rate_text
from modelexpress.transport.delays import LONGEST_GAP, OwnDelays
from modelexpress.transport.nixl.agent import LANES, Agent, backend_name
from modelexpress.transport.nixl.agents import Agents
from modelexpress.transport.nixl.reach import own_reach
from modelexpress.wire import peer_pb2

# Sleeping between polls halves throughput, so a read sleeps only once it is clearly slow.
_SPIN_SECONDS = 0.005
# An aborted read gets this long to finish, since fencing it interrupts every other link.
_GRACE_SECONDS = 0.2
# UCX emulates a read at about 0.3 GB/s, and any NIC with RDMA carries more than this over TCP.
_CRAWL_BYTES_PER_SECOND = 0.5e9


class NixlExporter:
    def __init__(self, store: PieceStore, agents: Agents) -> None:
        self._store, self._agents = store, agents
        self._offer = peer_pb2.NixlOffer(
            backend=backend_name(agents.settings),
            agent=agents.serve(store),
            addresses=store.spans.address.astype("<u8").tobytes(),
            devices=_device_indexes(store),
            reach=own_reach(agents.settings),
        )

    def admit(self, grant: peer_pb2.Grant) -> contextlib.AbstractContextManager[object]:
        grant.nixl.CopyFrom(self._offer)
        return contextlib.nullcontext()

    def close(self) -> None:
        self._agents.stop_serving(self._store)


class NixlReader:
    """The pulling agent, which all links of one pull share so that the memory is registered once.

    Releasing a read does not stop it, and destroying the agent does. So a fence interrupts every link, and the
    healthy ones repeat their read on a new agent.
    """

    def __init__(self, store: PieceStore, agents: Agents, delays: OwnDelays) -> None:
        self.store, self.settings, self._agents, self._delays = store, agents.settings, agents, delays
        self.moved = 0  # The bytes that all links have read.
        self.unfinished: set[int] = set()
        self.fencing = 0
        self._changed = threading.Condition()
        self._agent: Agent | None = None
        self._sources: dict[bytes, bytes] = {}
        self._users = 0
        self._closed = False

    @contextlib.contextmanager
    def using(self, metadata: bytes) -> Iterator[tuple[Agent, bytes]]:
        """The agent, and its name for the source with this metadata."""
        with self._changed:
            self._changed.wait_for(lambda: not self.fencing)
            if self._closed:
                raise SourceError("the pull has ended")
            if not self._agent:
                with self._delays.setting_up():
                    self._agent = self._agents.for_pull(self.store)
            agent = self._agent
            if metadata not in self._sources:
                with agent.calling(SourceError, "NIXL cannot reach it"):
                    self._sources[metadata] = agent.native.loadRemoteMD(metadata)
            source = self._sources[metadata]
            self._users += 1
        try:
            yield agent, source
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def fence(self, agent: Agent | None) -> None:
        """Returns once no read of `agent` can land."""
        with self._changed:
            if agent is not self._agent:
                return
            self.fencing += 1
            self._changed.wait_for(lambda: self._agent is not agent or not self._users)
            if agent and self._agent is agent:
                while self.unfinished:
                    with contextlib.suppress(SourceError), agent.calling(SourceError, "releasing a read"):
                        agent.native.releaseXferReq(self.unfinished.pop())
                agent.close()
                self._agent, self._sources = None, {}
            self.fencing -= 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if (agent := self._agent) and not self._users and not self.unfinished and self._hands_back(agent):
                self._agent = None
            self.fence(self._agent)

    def _hands_back(self, agent: Agent) -> bool:
        """A source's keys may have changed by the next pull, so the agent forgets them."""
        if not self._agents.is_kept(self.store):
            return False
        with contextlib.suppress(SourceError), agent.calling(SourceError, "forgetting a source"):
            for source in set(self._sources.values()):
                agent.native.invalidateRemoteMD(source)
            return self._agents.take_back(self.store, agent)
        return False


class NixlLink:
    transport = "nixl"
    lanes = LANES  # One reads while the other verifies.

    def __init__(self, reader: NixlReader, offer: peer_pb2.NixlOffer, overlap: Overlap | None = None) -> None:
        store, backend = reader.store, backend_name(reader.settings)
        if offer.backend != backend:
            raise SourceError(
                f"it uses NIXL's {offer.backend} back end, and this worker {backend}. Set MX_NIXL_BACKEND."
            )
        overlap = overlap or Overlap.whole(store)
        regions = overlap.placement.region
        if len(offer.addresses) != 8 * regions.size or len(offer.devices) != regions.max(initial=-1) + 1:
            raise SourceError("its NIXL offer does not fit its layout")
        self._reader, self._metadata, self._pieces = reader, offer.agent, reader.store.pieces
        self._stop_at = float("inf")
        self._left_unfinished: set[Agent] = set()
        self._has_rdma = offer.reach.rdma
        self._busy_seconds, self._moved_before = 0.0, reader.moved
        cut, ours = store.pieces, np.array(_device_indexes(store))[store.spans.region]
        with reader.using(self._metadata):
            self._local = _descriptors(store.spans.address, ours, cut.span, cut.offset, cut.length)
        theirs = np.frombuffer(offer.addresses, "<i8"), np.array(offer.devices)[regions]
        span, offset = overlap.places(cut)
        self._remote = _descriptors(*theirs, span, offset, cut.length)
        self._is_theirs_staged = overlap.placement.is_staged(span)  # For each of our fragments.

    def read(self, lane: int, pieces: Sequence[int]) -> Generator[Sequence[int], None, None]:
        for region, group in self._pieces.by_region(pieces):
            memory = self._reader.store.regions[region]
            # Without RDMA, a read of host memory is a copy by our own core, and passes through its cache.
            for batch in memory.steps(group) if isinstance(memory, HostMemory) and not self._has_rdma else [group]:
                self._check_speed()
                polled = [0.0]  # Across interruptions, or each fence would give a frozen source a new lease of time.
                while not self._transfer(region, [self._pieces.fragments(piece) for piece in batch], polled):
                    pass
                self._busy_seconds += polled[0] / self.lanes
                self._reader.moved += sum(self._pieces.size[piece] for piece in batch)
                yield batch

    def _check_speed(self) -> None:
        """The bytes of all links count, since a link that only has a small share of a full NIC is not slow."""
        settings, busy, moved = self._reader.settings, self._busy_seconds, self._reader.moved - self._moved_before
        if settings.transport == "auto" and busy > settings.stall_timeout:
            if moved < busy * _CRAWL_BYTES_PER_SECOND:
                raise SourceError(f"NIXL reads at only {rate_text(moved, busy)}")
            self._busy_seconds, self._moved_before = 0.0, self._reader.moved

    def _transfer(self, region: int, parts: list[slice], polled: list[float]) -> bool:
        """False if a fence interrupted it."""
        if self._stop_at != float("inf"):
            raise SourceError("reading over NIXL was stopped")
        with self._reader.using(self._metadata) as (agent, source):
            api, kind, done = agent.api, agent.memory_kind(self._reader.store.regions[region].device), False
            # A refit may go from a GPU to the host, or the other way.
            is_staged, their_kind = self._reader.store.regions[region].is_staged, kind
            if self._is_theirs_staged[parts[0].start] != is_staged:
                their_kind = api.DRAM_SEG if is_staged else api.VRAM_SEG
            try:
                with agent.calling(ConnectionLostError, "reading over NIXL failed"):
                    local, remote = (
                        api.nixlXferDList(memory, np.concatenate([rows[part] for part in parts]))
                        for memory, rows in ((kind, self._local), (their_kind, self._remote))
                    )
                    handle = agent.native.createXferReq(api.NIXL_READ, local, remote, source, b"", agent.backends)
                    self._reader.unfinished.add(handle)
                    if done := self._complete(agent, handle, polled):
                        self._reader.unfinished.remove(handle)
                        agent.native.releaseXferReq(handle)
            finally:
                if not done:
                    self._left_unfinished.add(agent)
        return done

    def _complete(self, agent: Agent, handle: int, polled: list[float]) -> bool:
        looked_at, stall = time.monotonic(), self._reader.settings.stall_timeout
        status = agent.native.postXferReq(handle, b"")
        while status == agent.api.NIXL_IN_PROG:
            now = time.monotonic()
            polled[0] += now - looked_at if now - looked_at < LONGEST_GAP else 0
            looked_at = now
            if self._reader.fencing or now > self._stop_at:
                return False
            if polled[0] > stall:
                raise SourceError(f"no data moved over NIXL for {stall:g} s")
            time.sleep(0.0005) if polled[0] > _SPIN_SECONDS else os.sched_yield()
            status = agent.native.getXferStatus(handle)
        if status != agent.api.NIXL_SUCCESS:
            raise ConnectionLostError(f"reading over NIXL failed: {status}")
        return True

    def abort(self) -> None:
        self._stop_at = time.monotonic() + _GRACE_SECONDS

    def close(self) -> None:
        while self._left_unfinished:
            self._reader.fence(self._left_unfinished.pop())


def _device_indexes(store: PieceStore) -> list[int]:
    return [region.device.index for region in store.regions]


def _descriptors(addresses: Ints, devices: Ints, span: Ints, offset: Ints, length: Ints) -> np.ndarray:
    """A row for each fragment: address, length, device. The first two arguments have an entry for each span."""
    return np.stack([addresses[span] + offset, length, devices[span]], axis=1).astype(np.uint64)
