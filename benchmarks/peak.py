"""The most memory that this process adds while it is watched."""

import re
import threading
from pathlib import Path


class PeakMemory:
    """Anonymous memory, sampled each millisecond. Pages of a mapped checkpoint would flatter the peer load."""

    def __init__(self):
        self._start = self._peak = self._now()
        self._done = threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()

    @staticmethod
    def _now():
        return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def _sample(self):
        while not self._done.wait(0.001):
            self._peak = max(self._peak, self._now())

    def stop(self):
        self._done.set()
        return max(self._peak, self._now()) - self._start
