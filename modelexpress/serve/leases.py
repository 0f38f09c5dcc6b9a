"""Who is reading a source's weights now, and what they need to hear."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from modelexpress.errors import BusyError, SourceError
from modelexpress.serve import metrics
from modelexpress.swarm.timing import progress_delay
from modelexpress.wire import peer_pb2

# The registry assigns fewer. This limit holds when readers come without it.
MOST_LEASES = 32


@dataclass(eq=False)
class Lease:
    cut_off: Callable[[], object]
    reads_parts: bool = False
    lost: int = 0  # The pieces that have moved since the reader learned where they were.
    is_revoked: bool = False
    left: bool = False


class Leases:
    def __init__(
        self, have: int, most_bytes_per_second: float, patience: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Readers that have all been silent for `patience` are not waited for."""
        self._have = have
        self._rate = most_bytes_per_second
        self._changed = threading.Condition()
        self._leases: list[Lease] = []
        self._is_admitting = True
        self._patience, self._clock = patience, clock
        self._started = self._heard_at = clock()

    def set_have(self, have: int) -> None:
        with self._changed:
            self._have |= have
            self._changed.notify_all()

    def take_away(self, pieces: int) -> None:
        """Readers of parts go on with the other pieces, and readers of the whole are sent away. None is waited for."""
        with self._changed:
            for lease in self._leases:
                lease.lost |= pieces
                lease.is_revoked |= not lease.reads_parts
            self._changed.notify_all()

    @contextlib.contextmanager
    def hold(self, cut_off: Callable[[], object], lost: int | None = None) -> Iterator[Lease]:
        """`lost` is given for a reader of parts."""
        lease = Lease(cut_off, lost is not None, lost or 0)
        with self._changed:
            if not self._is_admitting:
                raise SourceError("it is stopping, and takes no new readers")
            if len(self._leases) >= MOST_LEASES:
                full = f"it has reached its limit of {MOST_LEASES} readers"
                raise BusyError(full) if self.is_being_read else SourceError(f"{full}, and none of them is reading")
            self._leases.append(lease)
            self.note_reading()
            self._changed.notify_all()
        metrics.LEASES_GRANTED.inc()
        try:
            with metrics.LEASES.track_inprogress():
                yield lease
        finally:
            with self._changed:
                self._leases.remove(lease)
                self._changed.notify_all()

    def note_reading(self) -> None:
        self._heard_at = self._clock()

    @property
    def is_being_read(self) -> bool:
        return bool(self._leases) and self._clock() - self._heard_at < self._patience

    def leave(self, lease: Lease) -> None:
        with self._changed:
            lease.left = True
            self._changed.notify_all()

    def events(self, lease: Lease) -> Iterator[peer_pb2.LeaseEvent]:
        """Yields the availability whenever it changes, and then the revocation. Ends when the reader has left."""
        told = None
        while True:
            with self._changed:
                while not (ending := lease.left or lease.is_revoked) and self._state(lease) == told:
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
            time.sleep(progress_delay(self._clock() - self._started))
        yield peer_pb2.LeaseEvent(revoked=True)
        # One-sided reads may be in flight until the reader says that it has fenced them.
        with self._changed:
            self._changed.wait_for(lambda: lease.left)

    def _state(self, lease: Lease) -> tuple[int, int, int]:
        return self._have & ~lease.lost, self._leases.index(lease), len(self._leases)

    def stop_admitting(self) -> None:
        with self._changed:
            self._is_admitting = False

    def wait_for_readers(self, deadline: float) -> bool:
        """Returns False if some were still reading at `deadline`."""
        with self._changed:
            while self.is_being_read and (left := deadline - self._clock()) > 0:
                self._changed.wait(min(left, self._patience / 4))
            return not self.is_being_read

    def revoke(self, patience: float) -> bool:
        """Asks the readers to leave now. Returns False if one had to be cut off after `patience`."""
        with self._changed:
            self._is_admitting = False
            for lease in self._leases:
                lease.is_revoked = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._leases, patience)
            remaining = list(self._leases)
        for lease in remaining:
            lease.cut_off()
        return not remaining
