"""Delays that are this process's own, and so must not count against a source."""

import contextlib
import threading
import time
from collections.abc import Iterator

# Whoever watches a pull looks far more often. After a longer gap, native code held the GIL or the process was paused.
LONGEST_GAP = 0.5


class OwnDelays:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._setting_up = 0
        self._ended_at = self._looked_at = time.monotonic()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """On a large host, starting a NIXL agent and registering memory can take half a minute."""
        with self._lock:
            self._setting_up += 1
        try:
            yield
        finally:
            with self._lock:
                self._setting_up -= 1
                self._ended_at = time.monotonic()

    def seconds_since_last(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._setting_up or now - self._looked_at > LONGEST_GAP:
                self._ended_at = now
            self._looked_at = now
            return now - self._ended_at
