"""One-sided reads of a source's registered memory."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from modelexpress.errors import SourceError, TransportError
from modelexpress.settings import Settings
from modelexpress.transport.agent import Agent
from modelexpress.transport.reach import own_reach
from modelexpress.weights.memory import Access
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

# Sleeping between polls halves throughput, so a read sleeps only once it is clearly slow.
_SPIN_SECONDS = 0.05


class NixlExporter:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        self._agent = Agent(weights, settings, serving=True)
        with self._agent.errors(TransportError, "cannot describe the NIXL agent"):
            self._offer = peer_pb2.NixlOffer(
                backend=settings.nixl_backend,
                agent=self._agent.native.getLocalMD(),
                addresses=weights.spans.address.astype("<u8").tobytes(),
                devices=self._agent.devices,
                reach=own_reach(),
            )

    def admit(self, grant: peer_pb2.Grant) -> contextlib.AbstractContextManager[object]:
        grant.nixl.CopyFrom(self._offer)
        return contextlib.nullcontext()

    def close(self) -> None:
        self._agent.close()


class NixlLink:
    """Has an agent of its own: releasing a transfer does not stop it, and destroying the agent does."""

    transport = "nixl"
    lanes = 2  # One reads while the other verifies.
    staged = False

    def __init__(self, weights: Weights, offer: peer_pb2.NixlOffer, settings: Settings) -> None:
        if offer.backend != settings.nixl_backend:
            raise SourceError(
                f"it uses NIXL's {offer.backend} back end, and MX_NIXL_BACKEND is {settings.nixl_backend}"
            )
        spans, self._pieces = weights.spans, weights.pieces
        if len(offer.addresses) != 8 * len(spans.address) or len(offer.devices) != len(spans.devices):
            raise SourceError("its NIXL offer does not fit its layout")
        self._stall = settings.stall_timeout
        self._aborted = False
        self._unfinished: set[int] = set()
        self._agent = Agent(weights, settings, serving=False, workers=self.lanes)
        self._local = self._descriptors(weights, spans.address.astype(np.uint64), self._agent.devices)
        self._remote = self._descriptors(weights, np.frombuffer(offer.addresses, "<u8"), offer.devices)
        try:
            with self._agent.errors(SourceError, "NIXL cannot reach it"):
                self._source = self._agent.native.loadRemoteMD(offer.agent)
        except SourceError:
            self.close()
            raise

    @staticmethod
    def _descriptors(weights: Weights, addresses: np.ndarray, devices: Sequence[int]) -> np.ndarray:
        """A row for each fragment: address, length, device."""
        pieces = weights.pieces
        device = np.array(devices, np.uint64)[weights.spans.region[pieces.span]]
        start = addresses[pieces.span] + pieces.offset.astype(np.uint64)
        return np.stack([start, pieces.length.astype(np.uint64), device], axis=1)

    def read(self, lane: int, pieces: Sequence[int], access: Callable[[int], Access]) -> Iterator[int]:
        for region, group in itertools.groupby(pieces, self._pieces.region.__getitem__):
            batch = list(group)
            with self._agent.errors(SourceError, "reading over NIXL failed"):
                self._transfer(self._agent.segments[region], [self._pieces.fragments(piece) for piece in batch])
            yield from batch

    def _transfer(self, segment: object, parts: list[slice]) -> None:
        agent, api = self._agent, self._agent.api
        local, remote = (
            api.nixlXferDList(segment, np.concatenate([rows[part] for part in parts]))
            for rows in (self._local, self._remote)
        )
        handle = agent.native.createXferReq(api.NIXL_READ, local, remote, self._source, b"", agent.backends)
        self._unfinished.add(handle)
        started = time.monotonic()
        status = agent.native.postXferReq(handle, b"")
        while status == api.NIXL_IN_PROG and not self._aborted:
            waited = time.monotonic() - started
            if waited > self._stall:
                raise SourceError(f"no data moved over NIXL for {self._stall:g} s")
            time.sleep(0.001) if waited > _SPIN_SECONDS else os.sched_yield()
            status = agent.native.getXferStatus(handle)
        if self._aborted or status != api.NIXL_SUCCESS:
            raise SourceError(f"reading over NIXL {'was stopped' if self._aborted else f'failed: {status}'}")
        self._unfinished.remove(handle)
        agent.native.releaseXferReq(handle)

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        while self._unfinished:
            with contextlib.suppress(SourceError), self._agent.errors(SourceError, "releasing a read"):
                self._agent.native.releaseXferReq(self._unfinished.pop())
        self._agent.close()
