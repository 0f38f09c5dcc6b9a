"""One `vllm serve` process on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelexpress.engines.api import ApiError, EngineApi
from modelexpress.errors import ModelExpressError

_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_STOP_SECONDS = 20


class Replica(EngineApi):
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path, api_key: str) -> None:
        # vLLM binds its port only after its imports. This socket keeps the kernel from giving it to another process
        # meanwhile, and does not stop vLLM, since both allow reuse and ours never listens.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        port = self._reservation.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}", api_key)
        self.log = log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
        command += ["--load-format", "modelexpress", "--host", "127.0.0.1", "--port", str(port)]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                env={**_LOOPBACK, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self, timeout: float, tick: Callable[[], None]) -> None:
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            tick()
            with contextlib.suppress(ApiError):
                super().request("/health", timeout=5)
                return
            time.sleep(0.5)
        ended = self.process.returncode is not None
        raise self._failure(f"vllm serve {'exited' if ended else f'was not ready after {timeout:g} s'}")

    def request(self, route: str, body: object = None, headers: Mapping[str, str] = {}, timeout: float = 0) -> Any:
        try:
            return super().request(route, body, headers, timeout)
        except ApiError as error:
            raise self._failure(str(error)) from None

    def _failure(self, what: str) -> ModelExpressError:
        lines = self.log.read_text(errors="replace").splitlines()
        causes = [line for line in lines if "Error: " in line][:3] or lines[-10:]
        return ModelExpressError("\n".join([f"{what}. Its log is {self.log}", *causes]))

    def close(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # Any worker that outlived the server.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._reservation.close()
