"""Lets another process of the same pod, such as a preStop hook, tell a worker to stop serving in good order.

Each worker listens on an abstract Unix socket. That needs no file, so it works on a read-only image, and it vanishes
with its process. The caller sends the seconds that readers may take, and the worker answers once it has withdrawn.
"""

import contextlib
import os
import re
import secrets
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from modelexpress.processes import family
from modelexpress.threads import DaemonExecutor

_REQUEST, _ANSWER, _CREDENTIALS = struct.Struct("<d"), struct.Struct("<?"), struct.Struct("3i")
# After the readers' time is up, a worker still revokes their leases and says goodbye to the registry.
_WITHDRAWAL_SECONDS = 10


class Drained(NamedTuple):
    pid: int
    problem: str  # Empty if every reader finished.


def _prefix() -> str:
    """Pods on the host's network share these names, so each name says whose process ids it uses."""
    return f"modelexpress-drain/{os.stat('/proc/self/ns/pid').st_ino}/"


class DrainListener:
    def __init__(self, drain: Callable[[float], bool]) -> None:
        self._drain = drain
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{_prefix()}{os.getpid()}/{secrets.token_hex(4)}")
        self._socket.listen()
        threading.Thread(target=self._accept, name="mx-drain", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError), self._socket:
            while True:
                caller = self._socket.accept()[0]
                pid, uid, _ = _CREDENTIALS.unpack(caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                # Only one who could also kill us may stop us. A process of another pod has the id 0 here.
                if pid and uid in (0, os.geteuid()):
                    DaemonExecutor().submit(self._answer, caller)
                else:
                    caller.close()

    def _answer(self, caller: socket.socket) -> None:
        with caller:
            (timeout,) = _REQUEST.unpack(caller.recv(_REQUEST.size))
            caller.send(_ANSWER.pack(self._drain(timeout)))


def drain_workers(timeout: float, pid: int | None = None) -> list[Drained]:
    """Drains the workers of this pod, or only those in the process `pid` and its descendants, all at once."""
    return drain_processes(timeout, None if pid is None else family(pid))


def drain_processes(timeout: float, pids: Collection[int] | None) -> list[Drained]:
    """It starts no thread, since Python may allow none in a process that is exiting."""
    listed = re.findall(rf"@({_prefix()}(\d+)/\w+)$", Path("/proc/net/unix").read_text(errors="replace"), re.MULTILINE)
    workers = {name: int(pid) for name, pid in listed if pids is None or int(pid) in pids}
    deadline, asked = time.monotonic() + timeout + _WITHDRAWAL_SECONDS, []
    with contextlib.ExitStack() as stack:
        for name, pid in workers.items():
            # A worker may have gone, while a child that it forked still holds its socket open.
            with contextlib.suppress(FileNotFoundError, ConnectionError, BlockingIOError):
                if os.geteuid() in (0, Path(f"/proc/{pid}").stat().st_uid):
                    worker = stack.enter_context(socket.socket(socket.AF_UNIX))
                    worker.setblocking(False)
                    worker.connect(f"\0{name}")
                    worker.send(_REQUEST.pack(timeout))
                    asked.append((pid, worker))
        return [Drained(pid, _await_answer(worker, deadline, timeout)) for pid, worker in asked]


def _await_answer(worker: socket.socket, deadline: float, timeout: float) -> str:
    """Returns the problem, if there is one. A worker that exits meanwhile has none."""
    worker.settimeout(max(deadline - time.monotonic(), 0.01))
    try:
        answer = worker.recv(_ANSWER.size)
    except ConnectionError:
        return ""
    except TimeoutError:
        return "it does not answer"
    if not answer or _ANSWER.unpack(answer)[0]:
        return ""
    return f"it cut off readers that needed more than {timeout:g} s. Raise MX_DRAIN_TIMEOUT."


def drain_on_sigterm(drain: Callable[[], object]) -> None:
    """Makes SIGTERM call `drain` before it ends this process. A program that handles the signal is left alone."""

    def drain_and_end(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
        drain()
        signal.raise_signal(number)

    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, drain_and_end)
