"""The raw limit of a TCP path: plain sockets that verify nothing."""

import contextlib
import itertools
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from modelexpress.access.tls import PEER_NAME

_SILENCE_SECONDS = 30
# The number of streams, and the sender's buffer, where 0 leaves it to the kernel.
SETUPS = list(itertools.product((1, 2, 4, 8), (0, 256 << 10, 1 << 20)))


def start_sending(data: memoryview, host: str, streams: int, buffer: int, tls: ssl.SSLContext | None = None) -> int:
    """Returns the port at which each of the next `streams` connections gets an equal part of `data`."""
    family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
    listener = socket.create_server((host, 0), family=family)
    listener.settimeout(_SILENCE_SECONDS)

    def send(sock: socket.socket, part: memoryview) -> None:
        if buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer)
        with contextlib.suppress(OSError):  # As our own transport does, where it may.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
        with contextlib.suppress(OSError), tls.wrap_socket(sock, server_side=True) if tls else sock as ready:
            ready.sendall(part)

    def accept() -> None:
        with contextlib.suppress(OSError), listener:
            for part in _parts(data, streams):
                threading.Thread(target=send, args=(listener.accept()[0], part), daemon=True).start()

    port: int = listener.getsockname()[1]
    threading.Thread(target=accept, daemon=True).start()
    return port


def receive(data: memoryview, host: str, port: int, streams: int, tls: ssl.SSLContext | None = None) -> float:
    """Fills `data`, and returns the bytes a second."""

    def fill(rest: memoryview) -> None:
        sock = socket.create_connection((host, port), _SILENCE_SECONDS)
        sock.settimeout(None)
        with tls.wrap_socket(sock, server_hostname=PEER_NAME) if tls else sock as ready:
            while rest:
                if not (count := ready.recv_into(rest, 0, 0 if tls else socket.MSG_WAITALL)):
                    raise ConnectionError("the sender closed the connection")
                rest = rest[count:]

    started = time.monotonic()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(fill, _parts(data, streams)))
    return len(data) / (time.monotonic() - started)


def _parts(data: memoryview, count: int) -> list[memoryview]:
    size = len(data) // count
    return [data[n * size : (n + 1) * size] for n in range(count)]
