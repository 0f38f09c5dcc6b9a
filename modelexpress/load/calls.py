"""Lets a Peer wait, as it closes, for the calls that other threads are making."""

import contextlib
import threading
from collections.abc import Iterator

from modelexpress.errors import LoadError


class Calls:
    """The threads that are inside `share` or `load`, and so may touch the weights."""

    def __init__(self) -> None:
        self.is_closed = False
        self.has_let_go = False  # Whether `close` has returned, after which the weights are not ours to write.
        self._threads: list[int] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @contextlib.contextmanager
    def in_callers_code(self) -> Iterator[None]:
        self._leave()
        try:
            yield
        finally:
            self._enter()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """The body makes the calls end, and this then waits until they have. A signal handler does not wait for the
        call that it has interrupted."""
        self.is_closed = True
        with self.under_way():
            yield
        with self._changed:
            self._changed.wait_for(lambda: set(self._threads) <= {threading.get_ident()})
        self.has_let_go = True

    def require_open(self) -> None:
        if self.is_closed:
            raise LoadError("this Peer was closed during the load")

    def _enter(self) -> None:
        with self._changed:
            self._threads.append(threading.get_ident())

    def _leave(self) -> None:
        with self._changed:
            self._threads.remove(threading.get_ident())
            self._changed.notify_all()
