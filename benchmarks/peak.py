"""The most memory that this process adds while it is watched."""

import re
import threading
from pathlib import Path


def anonymous_bytes():
    """Pages of a mapped checkpoint would flatter the peer load."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


class PeakMemory:
    """Sampled each millisecond."""

    def __init__(self):
        self._start = self._peak = anonymous_bytes()
        self._done = threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        while not self._done.wait(0.001):
            self._peak = max(self._peak, anonymous_bytes())

    def stop(self):
        self._done.set()
        return max(self._peak, anonymous_bytes()) - self._start
