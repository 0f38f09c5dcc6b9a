"""One metrics port for all the ranks of a pod.

Every rank listens on the port, and the one that gets a scrape asks the others over abstract Unix sockets. Those
belong to the pod's network namespace and vanish with their process, so there is no leader and no file to clean up.
The client library's own multiprocess mode is global to a process, and engines already use it.
"""

import contextlib
import http.server
import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest

from modelexpress.errors import TransportError
from modelexpress.transport.ports import bind_address

log = logging.getLogger(__name__)

_MOST_PROCESSES = 64
_ANSWER_SECONDS = 1


@cache
def join(own: CollectorRegistry, host: str, port: int) -> None:
    """Serves until the process ends. Metrics are never worth a failed start, so this only warns."""
    with contextlib.ExitStack() as stack:
        try:
            family, address = bind_address(host or _everywhere())
            dual = address == "::" and socket.has_dualstack_ipv6()
            public = socket.create_server((address, port), family=family, reuse_port=True, dualstack_ipv6=dual)
            stack.enter_context(public)
            private = _first_free_slot(port)
        except (OSError, TransportError) as error:
            log.warning("no metrics on port %d: %s. Check MX_METRICS_PORT.", port, error)
            return
        stack.pop_all()

    def tell(sock: socket.socket, _: object) -> None:
        families = [(f.name, f.documentation, f.type, [s[:3] for s in f.samples]) for f in own.collect()]
        sock.sendall(json.dumps(families).encode())

    for listener, answer in ((private, tell), (public, lambda sock, client: _Scrape(sock, client, _Pod(port)))):
        threading.Thread(target=_accept, args=(listener, answer), name="mx-metrics", daemon=True).start()


def _everywhere() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def _slot_address(port: int, slot: int) -> str:
    return f"\0modelexpress-metrics-{port}-{slot}"


def _first_free_slot(port: int) -> socket.socket:
    for slot in range(_MOST_PROCESSES):
        with contextlib.suppress(OSError):
            return socket.create_server(_slot_address(port, slot), family=socket.AF_UNIX)
    raise OSError(f"{_MOST_PROCESSES} processes already share it")


def _accept(listener: socket.socket, answer: Callable[[socket.socket, Any], object]) -> None:
    """One caller at a time, so that scrapes cannot take much of a serving process."""
    while True:
        try:
            sock, client = listener.accept()
            with sock:
                sock.settimeout(_ANSWER_SECONDS)
                answer(sock, client)
        except OSError:
            time.sleep(0.1)


class _Pod:
    """A collector of every rank's samples. `process` keeps them apart, so that no sum falls when a rank ends."""

    def __init__(self, port: int) -> None:
        self._port = port

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for slot in range(_MOST_PROCESSES):
            with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as sock:
                sock.settimeout(_ANSWER_SECONDS)
                sock.connect(_slot_address(self._port, slot))
                with sock.makefile("rb") as stream:
                    families = json.load(stream)
                for name, text, kind, samples in families:
                    family = merged.setdefault(name, Metric(name, text, kind))
                    for sample, labels, value in samples:
                        if not sample.endswith("_created"):
                            family.add_sample(sample, {**labels, "process": str(slot)}, value)
        return merged.values()


class _Scrape(http.server.BaseHTTPRequestHandler):
    def __init__(self, sock: socket.socket, client: Any, pod: Any) -> None:
        self._pod = pod
        super().__init__(sock, client, pod)

    def do_GET(self) -> None:
        body = generate_latest(self._pod)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
