"""Moves pieces of any region through host buffers, and lends the means for it to threads."""

import contextlib
import queue
from collections.abc import Iterator, Sequence

from modelexpress.pieces.regions import Wire
from modelexpress.pieces.store import PieceStore

# With two buffers of 4 MiB each, a pool pins 128 MiB.
_STAGED_CHANNELS = 16


class Channels:
    """For one thread: a channel to each region."""

    def __init__(self, store: PieceStore, *, host_only: bool = False) -> None:
        self._pieces = store.pieces
        self._by_region = {
            number: region.channel()
            for number, region in enumerate(store.regions)
            if not (host_only and region.is_staged)
        }

    def send(self, pieces: Sequence[int], send: Wire) -> None:
        for region, group in self._pieces.by_region(pieces):
            self._by_region[region].send(group, send)

    def receive(self, pieces: Sequence[int], fill: Wire) -> Iterator[Sequence[int]]:
        for region, group in self._pieces.by_region(pieces):
            yield from self._by_region[region].receive(group, fill)


class ChannelPool:
    """Pinned buffers are made up front, because allocating them later could break a CUDA graph capture."""

    def __init__(self, store: PieceStore, *, host_only: bool = False) -> None:
        self.is_limited = not host_only and any(region.is_staged for region in store.regions)
        self._direct = None if self.is_limited else Channels(store, host_only=host_only)
        self._free: queue.SimpleQueue[Channels] = queue.SimpleQueue()
        for _ in range(_STAGED_CHANNELS if self.is_limited else 0):
            self._free.put(Channels(store))

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Channels]:
        """Every borrower gives up on a stalled peer, so the wait is bounded."""
        channels = self._direct or self._free.get()
        try:
            yield channels
        finally:
            if not self._direct:
                self._free.put(channels)
