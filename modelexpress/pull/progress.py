"""The pieces of one pull, shared by all the threads that read them."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from modelexpress.errors import SourceError
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.overlap import Overlap
from modelexpress.pieces.store import PieceStore
from modelexpress.serve import metrics
from modelexpress.swarm.planner import Planner
from modelexpress.wire import peer_pb2

# For each piece that is in place: its digest, and the worker and transport that it came by.
Receipts = dict[int, tuple[bytes, str, str]]

# Lanes poll, because nothing signals when a rate limit or a slow upstream's pause expires.
_RECHECK_SECONDS = 0.05
_NEWS_SECONDS = 1


class PullProgress:
    def __init__(self, weights: PieceStore, manifest: Manifest, receipts: Receipts) -> None:
        for piece in [piece for piece, receipt in receipts.items() if receipt[0] != manifest[piece]]:
            del receipts[piece]
        self._weights, self._manifest, self._receipts = weights, manifest, receipts
        self._planner = Planner(manifest.count, sum(1 << piece for piece in receipts))
        self._lock = threading.Lock()
        self._work: dict[str, threading.Condition] = {}  # One for each upstream that may take pieces.
        self._left = threading.Condition(self._lock)
        self._heard = threading.Condition(self._lock)
        self._joined: dict[str, Overlap | None] = {}
        self.spent: set[str] = set()  # Upstreams that hold only some pieces, all of which we now have.
        self._announce: Callable[[int], None] = lambda have: None
        self._first_asked_at = 0.0
        self.seconds = 0.0  # From the first request to the latest verified piece.
        self.ended = threading.Event()
        if self._planner.complete:
            self.ended.set()

    @property
    def complete(self) -> bool:
        return self._planner.complete

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(self._weights.pieces.size[piece] for piece in self._receipts)

    def is_starved(self) -> bool:
        with self._lock:
            return self._planner.starved

    def lacks(self, overlap: Overlap) -> bool:
        return self._planner.lacks(overlap.pieces)

    def weakest(self) -> str | None:
        with self._lock:
            return self._planner.weakest()

    def trickling(self, patience: float) -> list[str]:
        with self._lock:
            return self._planner.trickling(time.monotonic(), patience)

    def holding_up_the_end(self, patience: float) -> list[str]:
        with self._lock:
            return self._planner.holding_up_the_end(time.monotonic(), patience)

    def announce_to(self, announce: Callable[[int], None]) -> None:
        with self._lock:
            self._announce = announce
            announce(self._planner.have)

    def join(self, name: str, lanes: int, overlap: Overlap | None) -> None:
        with self._lock:
            self._joined[name] = overlap
            self._planner.add(name, lanes, overlap.pieces if overlap else None)
            if not self.ended.is_set():
                self._work[name] = threading.Condition(self._lock)

    def hear(self, name: str, availability: peer_pb2.Availability) -> None:
        have, overlap = availability.have, self._joined.get(name)
        has = overlap.in_our_numbers(have) if overlap else int.from_bytes(have, "little")
        pace = availability.pace / self._weights.pieces.piece_size
        with self._lock:
            if name in self._work:
                self._planner.update(name, has, availability.reader_index, availability.reader_count, pace)
                self._work[name].notify()
                self._heard.notify_all()

    def next_batch(self, name: str) -> list[int]:
        """Waits for pieces to read. Empty once this upstream is to read no more."""
        with self._lock:
            while work := self._work.get(name):
                if batch := self._planner.take(name, time.monotonic()):
                    self._first_asked_at = self._first_asked_at or time.monotonic()
                    work.notify()  # There may be room for another lane.
                    return batch
                if self._joined[name] and self._planner.is_spent(name):
                    self.spent.add(name)
                    break
                work.wait(_RECHECK_SECONDS)
            return []

    def verify(self, name: str, transport: str, pieces: Sequence[int]) -> int:
        """Returns their size."""
        found = dict(zip(pieces, self._weights.digests(pieces), strict=True))
        good = [piece for piece in pieces if found[piece] == self._manifest[piece]]
        metrics.PULLED[transport].inc(nbytes := sum(self._weights.pieces.size[piece] for piece in good))
        with self._lock:
            self._receipts |= {piece: (found[piece], name, transport) for piece in good}
            self._planner.verified(name, good, now := time.monotonic())
            self.seconds = now - self._first_asked_at
            self._announce(self._planner.have)
            if self._planner.complete:
                self.ended.set()
        if (bad := sorted(found.keys() - good)) and not self._have_moved(name, bad):
            metrics.DIGEST_FAILURES.inc(len(bad))
            raise SourceError(f"piece {bad[0]} failed its digest check, in {self._weights.names_in(bad[0])}")
        return nbytes

    def _have_moved(self, name: str, pieces: Sequence[int]) -> bool:
        """An expert that moves during a read is no fault of the link. Word of it comes a moment later."""
        with self._lock:
            if not ((overlap := self._joined[name]) and overlap.can_move):
                return False
            return self._heard.wait_for(lambda: self._planner.give_back_if_gone(name, pieces), _NEWS_SECONDS)

    def stop(self, name: str) -> None:
        with self._lock:
            if work := self._work.pop(name, None):
                work.notify_all()

    def leave(self, name: str) -> None:
        """Gives the upstream's unfinished pieces to the others. Its reads must have been fenced."""
        with self._lock:
            self._planner.remove(name)
            del self._joined[name]
            self._left.notify_all()
            for work in self._work.values():
                work.notify()

    def wait_until_fenced(self) -> None:
        with self._lock:
            self._left.wait_for(lambda: not self._joined)


def bytes_received(store: PieceStore, receipts: Receipts) -> Counter[tuple[str, str]]:
    """By source and transport."""
    sizes: Counter[tuple[str, str]] = Counter()
    for piece, (_, source, transport) in receipts.items():
        if source:  # Otherwise the piece was in place before the pull.
            sizes[source, transport] += store.pieces.size[piece]
    return sizes
