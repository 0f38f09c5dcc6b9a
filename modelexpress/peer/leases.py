"""Who is reading a source's weights now."""

import contextlib
import threading
from collections.abc import Iterator

MOST_READERS = 32


class LeaseRefusedError(Exception):
    pass


class Leases:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._revocations: set[threading.Event] = set()
        self.draining = False

    @contextlib.contextmanager
    def hold(self) -> Iterator[threading.Event]:
        """Yields an event that is set when the reader must stop."""
        revoked = threading.Event()
        with self._changed:
            if self.draining or len(self._revocations) >= MOST_READERS:
                raise LeaseRefusedError("it is withdrawing" if self.draining else "it has too many readers")
            self._revocations.add(revoked)
        try:
            yield revoked
        finally:
            with self._changed:
                self._revocations.remove(revoked)
                self._changed.notify_all()

    def drain(self, deadline: float) -> bool:
        """Admits nobody new and asks readers to leave. False if one is still here after `deadline` seconds."""
        with self._changed:
            self.draining = True
            for revoked in self._revocations:
                revoked.set()
            return self._changed.wait_for(lambda: not self._revocations, deadline)
