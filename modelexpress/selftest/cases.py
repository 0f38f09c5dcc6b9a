"""What the self-test tries, on each kind of memory and each transport."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from modelexpress.selftest import model, sockets
from modelexpress.selftest.children import CheckError, Child
from modelexpress.selftest.listener import Listener, serve_one_test, settings_for_test
from modelexpress.selftest.reader import ReaderProcess
from modelexpress.settings import Address, Settings
from modelexpress.transport.nixl.nics import active_ports

_LOADS = 3
_HOST_BYTES, _GPU_BYTES = 1 << 30, 4 << 30


@dataclass
class Result:
    memory: str
    transport: str
    case: str
    status: Literal["pass", "fail", "skip"] = "pass"
    detail: str = ""
    bytes_per_second: float | None = None
    raw_bytes_per_second: float | None = None


@contextlib.contextmanager
def local_listener() -> Iterator[Listener]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=serve_one_test, args=(server,), daemon=True)
        thread.start()
        with contextlib.closing(Listener(Address(*server.getsockname()))) as listener:
            yield listener
        thread.join()


def run_all(listener: Listener, nbytes: int | None) -> Iterator[Result]:
    for memory in model.memory_kinds():
        if memory not in listener.memory_kinds:
            yield Result(memory, "any", "any", "skip", "the listener has no such memory")
            continue
        try:
            with contextlib.closing(Pair(listener, memory, nbytes)) as pair:
                yield from pair.run_all()
        except CheckError as error:
            yield Result(memory, "any", "sharing", "fail", str(error))


class Pair:
    """A source and a reader whose weights are in one kind of memory."""

    def __init__(self, listener: Listener, memory: str, nbytes: int | None) -> None:
        self._listener, self._memory = listener, memory
        self._layers = -(-(nbytes or (_HOST_BYTES if memory == "host" else _GPU_BYTES)) // model.LAYER_BYTES)
        port, self._token = listener.call("start", memory, self._layers)
        self._registry = Address(listener.host, port)
        self.reader = self._new_reader()

    def _new_reader(self) -> Child:
        return Child("reader", ReaderProcess, self._memory, self._layers)

    def settings(self, transport: str) -> Settings:
        return settings_for_test(server_address=str(self._registry), auth_token=self._token, transport=transport)

    def close(self) -> None:
        self.reader.close()

    def run_all(self) -> Iterator[Result]:
        if self._memory != "host":
            yield self._prove_kernels()
        yield from self._run_path("tcp", "tcp")
        try:
            best = self.best_transport()
        except CheckError as error:
            yield Result(self._memory, "auto", "MoE weights", "fail", str(error))
            return
        if best == "tcp":
            yield Result(self._memory, "one-sided", "any", "skip", self.reader.call("last_log_line"))
            return
        yield from self._run_path("auto", best)
        if best == "ipc" and active_ports():
            yield from self._run_path("nixl", "nixl")

    def _prove_kernels(self) -> Result:
        result = Result(self._memory, "any", "the digest kernel")
        try:
            if not self.reader.call("prove_kernels"):
                result.status, result.detail = "skip", "Triton is not installed, so digests go through the host"
        except CheckError as error:
            result.status, result.detail = "fail", str(error)
        return result

    def best_transport(self) -> str:
        transport: str = self.reader.call("load", self.settings("auto")).transport
        if transport != "ipc" and self._memory == "cuda" and self._listener.host == "127.0.0.1":
            raise CheckError(f"GPUs of one host should use IPC, not {transport}. {self.reader.call('last_log_line')}")
        return transport

    def _run_path(self, setting: str, transport: str) -> Iterator[Result]:
        cases: dict[str, Callable[[Settings, Result], None]] = {
            "MoE weights": self.measure,
            "a damaged piece": self._damage,
            "a killed reader": self._kill_a_reader,
        }
        if self._memory.startswith("cuda"):
            cases["CUDA graph capture"] = self._capture
        for name, case in cases.items():
            result = Result(self._memory, transport, name)
            try:
                case(self.settings(setting), result)
            except CheckError as error:
                result.status, result.detail = "fail", str(error)
            if self.reader.status is not None:
                self.reader = self._new_reader()
            yield result

    def measure(self, settings: Settings, result: Result) -> None:
        reports = [self.reader.call("load", settings) for _ in range(_LOADS)]
        result.bytes_per_second = max(sum(r.bytes_by_source.values()) / r.transfer_seconds for r in reports)
        if result.transport == "tcp":
            result.raw_bytes_per_second = max(
                self.reader.call("receive", self._listener.host, self._listener.call("start_sending", setup), setup)
                for setup in range(len(sockets.SETUPS))
            )
        elif result.transport == "ipc":
            result.raw_bytes_per_second = self.reader.call("copy_between_gpus")
        else:
            result.raw_bytes_per_second = self.reader.call("read_unverified", settings)

    def _damage(self, settings: Settings, result: Result) -> None:
        self._listener.call("flip_a_bit")
        try:
            self.reader.call("refuse_damage", settings)
        finally:
            self._listener.call("flip_a_bit")

    def _kill_a_reader(self, settings: Settings, result: Result) -> None:
        with contextlib.suppress(CheckError):
            self.reader.call("die_while_loading", settings)
        was_killed = self.reader.status == -signal.SIGKILL
        self.reader.close()
        if not was_killed:
            raise CheckError("the reader got no piece")
        self.reader = self._new_reader()
        self.reader.call("load", settings)

    def _capture(self, settings: Settings, result: Result) -> None:
        self._listener.call("start_decoding", True)
        try:
            self.reader.call("load", settings)
        finally:
            self._listener.call("stop_decoding")
