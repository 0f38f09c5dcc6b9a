"""Lends accesses to threads. On a device each owns buffers, so there are only a few."""

import contextlib
import queue
from collections.abc import Callable, Iterator

from modelexpress.weights.memory import Access, HostMemory
from modelexpress.weights.weights import Weights

_DEVICE_ACCESSES = 8


class AccessPool:
    """Staging buffers are made up front: allocating pinned memory later could break a CUDA graph capture."""

    def __init__(self, weights: Weights, *, staged: bool) -> None:
        self._direct = weights.access() if all(isinstance(r, HostMemory) for r in weights.regions) else None
        self.is_limited = self._direct is None
        # The last one returned goes out first, so that only as many digest buffers exist as are used at once.
        self._free: queue.LifoQueue[Callable[[int], Access]] = queue.LifoQueue()
        for _ in range(0 if self._direct else _DEVICE_ACCESSES):
            self._free.put(weights.access(staged=staged))

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Callable[[int], Access]]:
        """Every borrower gives up on a stalled peer, so the wait is bounded."""
        access = self._direct or self._free.get()
        try:
            yield access
        finally:
            if not self._direct:
                self._free.put(access)
