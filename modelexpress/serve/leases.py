"""Who is reading a source's weights now, and what they need to hear."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from modelexpress.errors import BusyError
from modelexpress.serve import metrics
from modelexpress.swarm.timing import progress_delay
from modelexpress.wire import peer_pb2

# The registry assigns fewer. This limit holds when readers come without it.
MOST_LEASES = 32


@dataclass(eq=False)
class Lease:
    cut_off: Callable[[], object]
    left: bool = False


class Leases:
    def __init__(self, have: int, most_bytes_per_second: float) -> None:
        self._have = have
        self._rate = most_bytes_per_second
        self._changed = threading.Condition()
        self._leases: list[Lease] = []
        self._draining = False
        self._started = time.monotonic()

    def set_have(self, have: int) -> None:
        with self._changed:
            self._have |= have
            self._changed.notify_all()

    @contextlib.contextmanager
    def hold(self, cut_off: Callable[[], object]) -> Iterator[Lease]:
        lease = Lease(cut_off)
        with self._changed:
            if self._draining or len(self._leases) >= MOST_LEASES:
                raise BusyError("it is withdrawing" if self._draining else "it has too many readers")
            self._leases.append(lease)
            self._changed.notify_all()
        metrics.LEASES_GRANTED.inc()
        try:
            with metrics.LEASES.track_inprogress():
                yield lease
        finally:
            with self._changed:
                self._leases.remove(lease)
                self._changed.notify_all()

    def leave(self, lease: Lease) -> None:
        with self._changed:
            lease.left = True
            self._changed.notify_all()

    def events(self, lease: Lease) -> Iterator[peer_pb2.LeaseEvent]:
        """Yields the availability whenever it changes, and then the revocation. Ends when the reader has left."""
        told = None
        while True:
            with self._changed:
                while not (ending := lease.left or self._draining) and self._state(lease) == told:
                    self._changed.wait()
                told = have, reader_index, reader_count = self._state(lease)
            if ending:
                break
            pieces = have.to_bytes((have.bit_length() + 7) // 8, "little")
            yield peer_pb2.LeaseEvent(
                availability=peer_pb2.Availability(
                    have=pieces, reader_index=reader_index, reader_count=reader_count, pace=self._rate / reader_count
                )
            )
            time.sleep(progress_delay(time.monotonic() - self._started))
        yield peer_pb2.LeaseEvent(revoked=True)
        # One-sided reads may be in flight until the reader says that it has fenced them.
        with self._changed:
            self._changed.wait_for(lambda: lease.left)

    def _state(self, lease: Lease) -> tuple[int, int, int]:
        return self._have, self._leases.index(lease), len(self._leases)

    def drain(self, deadline: float) -> bool:
        """Admits nobody new and asks readers to leave. Returns False if one had to be cut off after `deadline`."""
        with self._changed:
            self._draining = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._leases, deadline)
            remaining = list(self._leases)
        for lease in remaining:
            lease.cut_off()
        return not remaining
