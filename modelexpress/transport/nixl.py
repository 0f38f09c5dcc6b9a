"""One-sided reads of a source's registered memory."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from modelexpress.errors import ConnectionLostError, SourceError, TransportError
from modelexpress.settings import Settings
from modelexpress.transport.agent import Agent, devices
from modelexpress.transport.reach import own_reach
from modelexpress.weights.memory import Access
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

_LANES = 2  # One reads while the other verifies.
# Sleeping between polls halves throughput, so a read sleeps only once it is clearly slow.
_SPIN_SECONDS = 0.005
# An aborted read gets this long to finish, since fencing it interrupts every other link.
_GRACE_SECONDS = 0.2


class NixlExporter:
    def __init__(self, weights: Weights, settings: Settings, shared: Agent | None = None) -> None:
        self._weights, self._is_own = weights, shared is None
        self._agent = shared or Agent(weights, settings, serving=True)
        if shared:
            shared.register(weights)
        with self._agent.errors(TransportError, "cannot describe the NIXL agent"):
            self._offer = peer_pb2.NixlOffer(
                backend=settings.nixl_backend,
                agent=self._agent.native.getLocalMD(),
                addresses=weights.spans.address.astype("<u8").tobytes(),
                devices=devices(weights),
                reach=own_reach(),
            )

    def admit(self, grant: peer_pb2.Grant) -> contextlib.AbstractContextManager[object]:
        grant.nixl.CopyFrom(self._offer)
        return contextlib.nullcontext()

    def close(self) -> None:
        self._agent.close() if self._is_own else self._agent.deregister(self._weights)


class NixlReader:
    """The pulling agent, which all links of one pull share so that the memory is registered once.

    Releasing a read does not stop it, and destroying the agent does. So a fence interrupts every link, and the
    healthy ones repeat their read on a new agent.
    """

    def __init__(self, weights: Weights, settings: Settings) -> None:
        self.weights, self.settings = weights, settings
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
            agent = self._agent = self._agent or Agent(self.weights, self.settings, serving=False, workers=_LANES)
            if metadata not in self._sources:
                with agent.errors(SourceError, "NIXL cannot reach it"):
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
                    with contextlib.suppress(SourceError), agent.errors(SourceError, "releasing a read"):
                        agent.native.releaseXferReq(self.unfinished.pop())
                agent.close()
                self._agent, self._sources = None, {}
            self.fencing -= 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.fence(self._agent)


class NixlLink:
    transport = "nixl"
    lanes = _LANES
    staged = False

    def __init__(self, reader: NixlReader, offer: peer_pb2.NixlOffer, part: int | None = None) -> None:
        spans, backend = reader.weights.spans, reader.settings.nixl_backend
        if offer.backend != backend:
            raise SourceError(f"it uses NIXL's {offer.backend} back end, and MX_NIXL_BACKEND is {backend}")
        held = slice(None) if part is None else slice(part, part + 1)
        if len(offer.addresses) != 8 * len(spans.address[held]) or len(offer.devices) != len(spans.devices):
            raise SourceError("its NIXL offer does not fit its layout")
        self._reader, self._metadata, self._pieces = reader, offer.agent, reader.weights.pieces
        self._stop_at = float("inf")
        self._left_unfinished: set[Agent] = set()
        with reader.using(self._metadata):
            self._local = _descriptors(reader.weights, spans.address.astype(np.uint64), devices(reader.weights))
        theirs = np.zeros(len(spans.address), np.uint64)
        theirs[held] = np.frombuffer(offer.addresses, "<u8")
        self._remote = _descriptors(reader.weights, theirs, offer.devices)

    def read(self, lane: int, pieces: Sequence[int], access: Callable[[int], Access]) -> Iterator[int]:
        for region, group in itertools.groupby(pieces, self._pieces.region.__getitem__):
            batch = list(group)
            polled = [0.0]  # Across interruptions, or each fence would give a frozen source a new lease of time.
            while not self._transfer(region, [self._pieces.fragments(piece) for piece in batch], polled):
                pass
            yield from batch

    def _transfer(self, region: int, parts: list[slice], polled: list[float]) -> bool:
        """False if a fence interrupted it."""
        if self._stop_at != float("inf"):
            raise SourceError("reading over NIXL was stopped")
        with self._reader.using(self._metadata) as (agent, source):
            api, done = agent.api, False
            try:
                with agent.errors(ConnectionLostError, "reading over NIXL failed"):
                    local, remote = (
                        api.nixlXferDList(agent.segments[region], np.concatenate([rows[part] for part in parts]))
                        for rows in (self._local, self._remote)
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
        started, stall = time.monotonic() - polled[0], self._reader.settings.stall_timeout
        status = agent.native.postXferReq(handle, b"")
        while status == agent.api.NIXL_IN_PROG:
            now = time.monotonic()
            if self._reader.fencing or now > self._stop_at:
                polled[0] = now - started
                return False
            if now - started > stall:
                raise SourceError(f"no data moved over NIXL for {stall:g} s")
            time.sleep(0.0005) if now - started > _SPIN_SECONDS else os.sched_yield()
            status = agent.native.getXferStatus(handle)
        if status != agent.api.NIXL_SUCCESS:
            raise ConnectionLostError(f"reading over NIXL failed: {status}")
        return True

    def abort(self) -> None:
        self._stop_at = time.monotonic() + _GRACE_SECONDS

    def close(self) -> None:
        while self._left_unfinished:
            self._reader.fence(self._left_unfinished.pop())


def _descriptors(weights: Weights, addresses: np.ndarray, indexes: Sequence[int]) -> np.ndarray:
    """A row for each fragment: address, length, device."""
    pieces = weights.pieces
    device = np.array(indexes, np.uint64)[weights.spans.region[pieces.span]]
    start = addresses[pieces.span] + pieces.offset.astype(np.uint64)
    return np.stack([start, pieces.length.astype(np.uint64), device], axis=1)
