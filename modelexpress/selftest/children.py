"""Objects that live in a process of their own, since a broken driver can crash or hang whoever uses it."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any

from modelexpress.errors import ModelExpressError

# Creating a NIXL agent or compiling a kernel can take half a minute.
ANSWER_SECONDS = 180
# Children come from a fork server, which pays for importing torch once.
_CONTEXT = multiprocessing.get_context("forkserver")


class CheckError(ModelExpressError):
    """A case of the self-test did not pass."""


class Child:
    def __init__(self, role: str, make: Callable[..., object], *arguments: object) -> None:
        _CONTEXT.set_forkserver_preload(["modelexpress.selftest.source", "modelexpress.selftest.reader"])
        self._role, (self._pipe, theirs) = role, _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(ANSWER_SECONDS):
                self.close()
                raise CheckError(f"the {self._role} hung for {ANSWER_SECONDS} s")
            error, result = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise CheckError(f"the {self._role} died with status {self._process.exitcode}") from None
        if error:
            raise CheckError(error)
        return result

    @property
    def status(self) -> int | None:
        return self._process.exitcode

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Any, make: Callable[..., object], arguments: tuple[object, ...]) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    instance = None
    while True:
        method, given = pipe.recv()
        try:
            instance = instance or make(*arguments)
            pipe.send(("", getattr(instance, method)(*given)))
        except Exception as error:  # noqa: BLE001  Whatever a driver raises belongs in the report.
            pipe.send((str(error) if isinstance(error, ModelExpressError) else repr(error), None))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
