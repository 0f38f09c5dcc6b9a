"""The side of a self-test that has the weights, and the other side's handle on it.

They talk in lines of JSON: `[request, arguments]` one way, and `[error, result]` the other.
"""

import contextlib
import json
import secrets
import socket
from typing import Any

from modelexpress.errors import ModelExpressError
from modelexpress.registry.server.app import embedded
from modelexpress.selftest import model
from modelexpress.selftest.children import ANSWER_SECONDS, CheckError, Child
from modelexpress.selftest.source import SourceProcess
from modelexpress.settings import Address, Settings

_GREETING = "modelexpress selftest 1"
_LONGEST_LINE = 64 << 10
MOST_LAYERS = 4096
_SOURCE_REQUESTS = ("flip_a_bit", "start_sending", "start_decoding", "stop_decoding")


def settings_for_test(**values: Any) -> Settings:
    """The user's NIXL and port settings count. A fleet's registry, credentials and limits do not."""
    apart: dict[str, Any] = {
        "auth_token_path": "",
        "tls_dir": "",
        "tls_mutual": False,
        "metrics_enabled": False,
        "max_upload_rate": 0,
    }
    return Settings(**{"server_address": "", "transport": "auto", **apart, **values})


def serve_one_test(server: socket.socket) -> None:
    """Returns once the first caller that asks for a test has gone."""
    while True:
        sock = server.accept()[0]
        sock.settimeout(2 * ANSWER_SECONDS)
        with contextlib.closing(_Session(sock.getsockname()[0].removeprefix("::ffff:"))) as session:
            with contextlib.suppress(OSError, ValueError, TypeError), sock, sock.makefile("rw") as lines:
                while line := lines.readline(_LONGEST_LINE):
                    print(json.dumps(session.answer(*json.loads(line))), file=lines, flush=True)
            if session.has_begun:
                return


class _Session:
    def __init__(self, host: str) -> None:
        self.has_begun = False
        self._host, self._stack = host, contextlib.ExitStack()
        self._source: Child | None = None

    def answer(self, request: str, arguments: list[Any]) -> tuple[str, object]:
        try:
            if request == "greet":
                self.has_begun = True
                return "", (_GREETING, model.memory_kinds())
            if request == "start":
                return "", self._start(*arguments)
            if request in _SOURCE_REQUESTS and self._source:
                return "", self._source.call(request, *arguments)
        except ModelExpressError as error:
            return str(error), None
        return "the listener does not know this request", None

    def _start(self, memory: str, layers: int) -> tuple[int, str]:
        """Replaces the registry and the source. Returns the registry's port and token."""
        self.close()
        if memory not in model.memory_kinds() or not 0 < layers <= MOST_LAYERS:
            raise CheckError("the listener cannot make such weights")
        token = secrets.token_urlsafe()
        registry = self._stack.enter_context(embedded(settings_for_test(auth_token=token), self._host))
        settings = settings_for_test(auth_token=token, server_address=str(registry), worker_host=self._host)
        self._source = Child("source", SourceProcess, settings, memory, layers)
        self._stack.callback(self._source.close)
        self._source.call("share")
        return registry.port, token

    def close(self) -> None:
        self._stack.close()


class Listener:
    """A connection to a process that runs `serve_one_test`."""

    def __init__(self, address: Address) -> None:
        self.host = address.host
        remedy = "Run `modelexpress selftest --listen` there first, from the same release."
        try:
            with socket.create_connection(address[:2], timeout=5) as sock:
                sock.settimeout(2 * ANSWER_SECONDS)
                self._lines = sock.makefile("rw")
            greeting, kinds = self.call("greet")
        except (OSError, CheckError, UnicodeError) as error:
            raise CheckError(f"no self-test listens at {address} ({error}). {remedy}") from None
        if greeting != _GREETING:
            raise CheckError(f"the self-test at {address} is of another version. {remedy}")
        self.memory_kinds: list[str] = kinds

    def call(self, request: str, *arguments: object) -> Any:
        try:
            print(json.dumps([request, arguments]), file=self._lines, flush=True)
            error, result = json.loads(self._lines.readline(_LONGEST_LINE))
        except (OSError, ValueError, TypeError):
            raise CheckError("the listener does not answer") from None
        if error:
            raise CheckError(error)
        return result

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._lines.close()
