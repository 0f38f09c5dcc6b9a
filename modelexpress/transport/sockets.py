"""Moves lists of buffers over a socket, plain or TLS, and gives up when nothing moves."""

import contextlib
import errno
import socket
import ssl
import struct
import time
from collections.abc import Callable, Sequence

from modelexpress.access.tls import PEER_NAME

_IOV_MAX = 1024
_TICK_SECONDS = 0.25
_TICK = struct.pack("ll", 0, int(_TICK_SECONDS * 1e6))


def secured(sock: socket.socket, context: ssl.SSLContext | None) -> socket.socket:
    """Takes over `sock`. It does not block: `prepare` shakes hands."""
    if context is None:
        return sock
    serving = context.protocol == ssl.PROTOCOL_TLS_SERVER
    name = None if serving else PEER_NAME
    return context.wrap_socket(sock, server_side=serving, do_handshake_on_connect=False, server_hostname=name)


def prepare(sock: socket.socket, stall: float) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # BBR paces with timers, which costs a third of the throughput on a short, fast path.
    if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
    if isinstance(sock, ssl.SSLSocket):
        sock.settimeout(stall)
        sock.do_handshake()
        sock.settimeout(_TICK_SECONDS)
        return
    # Blocking calls with a kernel timeout move a whole piece in one call; Python's timeouts would poll.
    sock.settimeout(None)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TICK)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TICK)


def shut(sockets: Sequence[socket.socket]) -> None:
    """Unlike close, shutdown wakes a thread that is blocked on the socket."""
    for sock in sockets:
        with contextlib.suppress(OSError):
            # A TLS socket's own method would first drop TLS, and that thread's next write would be in the clear.
            socket.socket.shutdown(sock, socket.SHUT_RDWR)


def send(sock: socket.socket, buffers: list[memoryview], stall: float) -> None:
    if isinstance(sock, ssl.SSLSocket):
        _move(lambda part: sock.write(part[0]), buffers, stall, 1)
    else:
        _move(lambda part: sock.sendmsg(part, (), socket.MSG_NOSIGNAL), buffers, stall, _IOV_MAX)


def fill(sock: socket.socket, buffers: list[memoryview], stall: float) -> None:
    if isinstance(sock, ssl.SSLSocket):
        _move(lambda part: sock.recv_into(part[0]), buffers, stall, 1)
    else:
        _move(lambda part: sock.recvmsg_into(part, 0, socket.MSG_WAITALL)[0], buffers, stall, _IOV_MAX)


def receive(sock: socket.socket, size: int, stall: float) -> bytes:
    buffer = bytearray(size)
    fill(sock, [memoryview(buffer)], stall)
    return bytes(buffer)


def _move(call: Callable[[list[memoryview]], int], buffers: list[memoryview], stall: float, at_once: int) -> None:
    """Repeats a scatter or gather call until all of `buffers` has moved. Consumes the list."""
    at, moved_at = 0, time.monotonic()
    while at < len(buffers):
        try:
            moved = call(part := buffers[at : at + at_once])
        except (BlockingIOError, TimeoutError) as error:
            if error.errno == errno.ETIMEDOUT:  # The kernel has given up on the connection.
                raise
            if time.monotonic() - moved_at > stall:
                raise TimeoutError(f"no data moved for {stall:g} s") from None
            continue
        if not moved:
            raise ConnectionError("the connection was closed")
        moved_at = time.monotonic()
        if moved == sum(map(len, part)):
            at, moved = at + len(part), 0
        while moved and moved >= len(buffers[at]):
            moved -= len(buffers[at])
            at += 1
        if moved:
            buffers[at] = buffers[at][moved:]
