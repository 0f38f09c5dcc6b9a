"""Background work that never holds up the end of the process."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 32


class DaemonExecutor(Executor):
    """A thread for each call. Python joins a thread pool before it runs exit handlers, and would wait on a
    frozen peer before our handler could cut it off."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:  # noqa: BLE001  Raised again by future.result().
                future.set_exception(error)

        threading.Thread(target=run, name="mx-call", daemon=True).start()
        return future


def on_each(call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """In parallel. Raises only once the calls that it has started have ended."""
    results: list[R] = []
    rest = list(items)
    while rest:
        batch, rest = [DaemonExecutor().submit(call, item) for item in rest[:_AT_ONCE]], rest[_AT_ONCE:]
        wait(batch)
        results += [future.result() for future in batch]
    return results
