"""Real processes for tests: objects that live in a child, and the registry as users start it."""

import contextlib
import itertools
import multiprocessing.connection
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".build/tools/bin"
MODELEXPRESS = [sys.executable, "-m", "modelexpress"]

# Children come from a fork server, which pays for importing torch and vLLM once.
CONTEXT = multiprocessing.get_context("forkserver")


class RemoteError(Exception):
    pass


def _host(pipe, environment, kind, args, kwargs):
    os.environ.clear()
    os.environ.update(environment)
    instance = None
    request = (None, args, kwargs)
    while request:
        method, args, kwargs = request
        try:
            if method is None:
                instance, result = kind(*args, **kwargs), None
            else:
                result = getattr(instance, method)(*args, **kwargs)
            pipe.send((True, result))
        except Exception:  # noqa: BLE001
            pipe.send((False, traceback.format_exc()))
        request = pipe.recv()


class Remote:
    """An instance of `kind` in a child process. Calling a method on this calls it there."""

    def __init__(self, kind, *args, env=None, **kwargs):
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = CONTEXT.Process(target=_host, args=(theirs, {**os.environ, **(env or {})}, kind, args, kwargs))
        self.process.start()
        theirs.close()
        self._owed = 1

    def begin(self, method, *args, **kwargs):
        self._pipe.send((method, args, kwargs))
        self._owed += 1
        return self

    def finish(self, timeout=150):
        return finish_all([self], timeout)[0]

    def is_busy(self):
        return self._owed > 1 or (self._owed == 1 and not self._pipe.poll())

    def _receive(self):
        self._owed -= 1
        succeeded, result = self._pipe.recv()
        if not succeeded:
            raise RemoteError(result)
        return result

    def __getattr__(self, method):
        return lambda *args, **kwargs: self.begin(method, *args, **kwargs).finish()

    def signal(self, number):
        os.kill(self.process.pid, number)
        if number == signal.SIGSTOP:
            wait_until(lambda: is_stopped(self.process.pid))

    def leave(self, wait=True):
        """Lets the process end as a script does."""
        self._pipe.send(None)
        self.process.join(20 if wait else 0)

    def kill(self):
        self.process.kill()
        self.process.join()


def finish_all(remotes, timeout=150):
    """Raises the first failure at once, since the others may be waiting for the process that failed."""
    results, deadline = {}, time.monotonic() + timeout
    while waiting := {remote._pipe: remote for remote in remotes if remote._owed}:
        ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            raise TimeoutError(f"{len(waiting)} processes did not answer in {timeout} s")
        for pipe in ready:
            results[waiting[pipe]] = waiting[pipe]._receive()
    return [results.get(remote) for remote in remotes]


class Ranks:
    """Calling a method calls it on every rank at once, and gives a list."""

    ranks = ()

    def wait(self):
        finish_all(self.ranks)
        return self

    def __getattr__(self, method):
        return lambda *args: finish_all([rank.begin(method, *args) for rank in self.ranks])

    def kill(self):
        for rank in self.ranks:
            rank.kill()


def _run_command(command, arguments, environment, cwd, output, log, prepare):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd or ".")
    os.dup2(output.fileno(), 1)
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    if prepare:
        prepare()
    if command:
        os.execvp(command[0], [*map(str, command), *arguments])
    sys.argv[1:] = arguments
    runpy.run_module("modelexpress", run_name="__main__")


class RegistryProcess:
    """`modelexpress serve`. Without a `command` it is forked, which saves the imports. It first calls `prepare`."""

    def __init__(
        self,
        port=0,
        host="127.0.0.1",
        env=None,
        command=None,
        cwd=None,
        store=None,
        log=None,
        arguments=(),
        prepare=None,
    ):
        arguments = ["serve", *arguments, "--host", host, "--port", str(port), *(["--store", store] if store else [])]
        ours, theirs = multiprocessing.Pipe(duplex=False)
        details = command, arguments, {**os.environ, **(env or {})}, cwd, theirs, log and log.name, prepare
        self.process = CONTEXT.Process(target=_run_command, args=details)
        self.process.start()
        theirs.close()
        with ours, open(ours.fileno(), closefd=False) as output:
            self.address = re.search(r"listening on (\S+)", output.readline())[1]
        self.port = int(self.address.rpartition(":")[2])

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()


class HolderProcess:
    """`modelexpress hold`, forked as the registry is. Its log goes to a file beside its folder."""

    def __init__(self, folder, *arguments, env=None, command=None, prepare=None, may_die=False):
        self.folder, self._log = folder, folder.with_name(f"{folder.name}.log")
        self._log.write_text("")
        ours, theirs = multiprocessing.Pipe(duplex=False)
        # The default limit would depend on how full this disk is. A later --max-bytes wins.
        arguments = ["hold", "--dir", str(folder), "--max-bytes", "1TB", *map(str, arguments)]
        details = command, arguments, {**os.environ, **(env or {})}, None, theirs, self._log, prepare
        self.process = CONTEXT.Process(target=_run_command, args=details)
        self.process.start()
        theirs.close()
        with ours, open(ours.fileno(), closefd=False) as output:
            assert output.readline().startswith("holding") or may_die, self.log

    @property
    def log(self):
        return self._log.read_text()

    def copies(self):
        return sorted(path for path in self.folder.glob("v1/*-*") if path.suffix != ".partial")

    def kill(self):
        self.process.kill()
        self.process.join()


# Which of the test processes this is. A run without xdist keeps clear of those of a run with it.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw20")[2:])
# The kernel hands out ports from 32768 up, so no other process takes one of these before the test binds it.
_PORTS = itertools.cycle(range(20_000 + 500 * WORKER, 32_000)[:500])


def free_port():
    for port in itertools.islice(_PORTS, 500):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def is_stopped(pid):
    with contextlib.suppress(FileNotFoundError):  # A thread may end while we look.
        return all(stat.read_text().rpartition(") ")[2][0] == "T" for stat in Path(f"/proc/{pid}/task").glob("*/stat"))
    return False


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s")
        time.sleep(0.01)
    return result


def run_command(*arguments, env=None):
    return subprocess.run(
        [*MODELEXPRESS, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=570,
    )


def fork_command(*arguments, env=None):
    """As `run_command`, in a process that has its imports already. Not for tests of what a command imports."""
    arguments, (ours, theirs) = list(map(str, arguments)), multiprocessing.Pipe(duplex=False)
    with ours, open(ours.fileno(), closefd=False) as output, tempfile.NamedTemporaryFile("r") as log:
        details = None, arguments, {**os.environ, **(env or {})}, None, theirs, log.name, None
        (process := CONTEXT.Process(target=_run_command, args=details)).start()
        theirs.close()
        try:
            printed = output.read()
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, printed, log.read())


def cpu_environment():
    return dict(re.findall(r"^export (\w+)=(\S+)", (ROOT / "ci/cpu/env.sh").read_text(), re.MULTILINE))
