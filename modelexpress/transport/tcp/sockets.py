"""Moves lists of buffers over a socket, plain or TLS, and gives up when nothing moves."""

import contextlib
import errno
import functools
import socket
import ssl
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from modelexpress.access.tls import PEER_NAME
from modelexpress.pieces.probe import IOV_MAX, SafeCopy

T = TypeVar("T")

_TICK_SECONDS = 0.25
_UNSENT_BYTES = 256 << 10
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
    _limit_buffers(sock)
    # Blocking calls with a kernel timeout move a whole piece in one call; Python's timeouts would poll.
    sock.settimeout(None)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TICK)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TICK)


def _limit_buffers(sock: socket.socket) -> None:
    """Bytes that wait long in the kernel fall out of the processor's cache. Between hosts only the unsent ones are
    limited, since those in flight must fill the link."""
    if sock.getsockname()[0] == sock.getpeername()[0]:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNSENT_BYTES)
    with contextlib.suppress(OSError):  # Sandboxes such as gVisor lack this option.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


def shut(sockets: Sequence[socket.socket]) -> None:
    """Unlike close, shutdown wakes a thread that is blocked on the socket."""
    for sock in sockets:
        with contextlib.suppress(OSError):
            # A TLS socket's own method would first drop TLS, and that thread's next write would be in the clear.
            socket.socket.shutdown(sock, socket.SHUT_RDWR)


def send(sock: socket.socket, buffers: list[memoryview], stall: float, copy: SafeCopy | None = None) -> None:
    """With `copy`, buffers that are freed meanwhile give an OSError over TLS too."""
    if isinstance(sock, ssl.SSLSocket):
        # Without the cork, each record would travel as a packet of its own.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        _move_records(sock.write, copy.chunks(buffers) if copy else buffers, stall)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
    else:
        _move(lambda part: sock.sendmsg(part, (), socket.MSG_NOSIGNAL), buffers, stall)


def fill(sock: socket.socket, buffers: list[memoryview], stall: float) -> None:
    if isinstance(sock, ssl.SSLSocket):
        _move_records(functools.partial(sock.read, 0), buffers, stall)
    else:
        _move(lambda part: sock.recvmsg_into(part, 0, socket.MSG_WAITALL)[0], buffers, stall)


def receive(sock: socket.socket, size: int, stall: float) -> bytes:
    buffer = bytearray(size)
    fill(sock, [memoryview(buffer)], stall)
    return bytes(buffer)


def _move(call: Callable[[list[memoryview]], int], buffers: list[memoryview], stall: float) -> None:
    move_all(lambda part: _patiently(call, part, stall), buffers)


def move_all(call: Callable[[list[memoryview]], int], buffers: list[memoryview]) -> None:
    """Repeats a scatter or gather call until all of `buffers` has moved. Consumes the list."""
    at = 0
    while at < len(buffers):
        moved = call(part := buffers[at : at + IOV_MAX])
        if moved == sum(map(len, part)):
            at, moved = at + len(part), 0
        while moved and moved >= len(buffers[at]):
            moved -= len(buffers[at])
            at += 1
        if moved:
            buffers[at] = buffers[at][moved:]


def _move_records(call: Callable[[memoryview], Any], buffers: Iterable[memoryview], stall: float) -> None:
    """A TLS call moves only 16 KiB, so this loop does as little as it can."""
    for rest in buffers:
        while rest:
            rest = rest[_patiently(call, rest, stall) :]


def _patiently(call: Callable[[T], int], argument: T, stall: float) -> int:
    """Silence is counted in the call's own timeouts, so a pause of this process is not held against the other."""
    silence = 0.0
    while True:
        try:
            if moved := call(argument):
                return moved
            raise ConnectionError("the connection was closed")
        except (BlockingIOError, TimeoutError) as error:
            if error.errno == errno.ETIMEDOUT:  # The kernel has given up on the connection.
                raise
            silence += _TICK_SECONDS
        if silence > stall:
            raise TimeoutError(f"no data moved for {stall:g} s")
