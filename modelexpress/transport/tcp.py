"""Parallel sockets that read straight into the tensors.

A reader opens with MAGIC and its ticket. Each request is a count and that many piece numbers, as
little-endian uint32, and the reply is those pieces' bytes in order. Readers never name an address.
"""

import contextlib
import logging
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from modelexpress.errors import ConnectionLostError, SourceError
from modelexpress.transport.ports import bind_address, first_free
from modelexpress.weights.memory import Access
from modelexpress.weights.pool import AccessPool
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

MAGIC = b"MXT1"
_TICKET_BYTES = 16
_LANES = 4
_LONGEST_REQUEST = 4096
_MOST_UNGREETED = 64
_IOV_MAX = 1024
_TICK = struct.pack("ll", 0, 250_000)


class _Reader(NamedTuple):
    sockets: list[socket.socket]
    buffers: threading.Semaphore


class TcpExporter:
    def __init__(self, weights: Weights, stall: float) -> None:
        self._count = len(weights.pieces)
        self._stall = stall
        self._access = AccessPool(weights, staged=True)
        self._lock = threading.Lock()
        self._send_stall = stall / 3 if self._access.is_limited else stall
        self._readers: dict[bytes, _Reader] = {}  # By ticket.
        self._ungreeted: list[socket.socket] = []
        self._threads: list[threading.Thread] = []
        self._listener: socket.socket | None = None
        self._closed = threading.Event()
        self._port = 0

    def listen(self, host: str, base_port: int) -> None:
        if self._listener is None:
            family, address = bind_address(host)
            self._listener = first_free(base_port, lambda port: socket.create_server((address, port), family=family))
            self._port = self._listener.getsockname()[1]
            self._spawn(self._accept, self._listener)

    @contextlib.contextmanager
    def admit(self, grant: peer_pb2.Grant) -> Iterator[None]:
        grant.tcp.port, grant.tcp.ticket = self._port, (ticket := secrets.token_bytes(_TICKET_BYTES))
        with self._lock:
            reader = self._readers[ticket] = _Reader([], threading.Semaphore(2 if self._access.is_limited else _LANES))
        try:
            yield
        finally:
            with self._lock:
                self._readers.pop(ticket, None)
                _shut(reader.sockets)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            _shut([self._listener] if self._listener else [])
            for sockets in (self._ungreeted, *(reader.sockets for reader in self._readers.values())):
                _shut(sockets)
            self._readers.clear()
        for thread in self._threads:
            thread.join()

    def _spawn(self, job: Callable[[socket.socket], None], sock: socket.socket) -> None:
        thread = threading.Thread(target=job, args=(sock,), name="mx-tcp", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while not self._closed.is_set():
                try:
                    sock, _ = listener.accept()
                except OSError:  # Closed, or out of descriptors for now.
                    self._closed.wait(0.1)
                    continue
                with self._lock:
                    if self._closed.is_set() or len(self._ungreeted) >= _MOST_UNGREETED:
                        sock.close()
                    else:
                        self._ungreeted.append(sock)
                        self._spawn(self._serve, sock)

    def _serve(self, sock: socket.socket) -> None:
        with sock:
            reader = None
            try:
                reader = self._greet(sock)
                while reader:
                    self._answer(sock, reader)
            except OSError as error:
                log.debug("a reader's connection ended: %s", error)
                with self._lock:
                    _shut(reader.sockets if reader else [])

    def _greet(self, sock: socket.socket) -> _Reader | None:
        hello = b""
        try:
            _prepare(sock)
            hello = _receive(sock, len(MAGIC) + _TICKET_BYTES, self._stall)
        finally:
            with self._lock:
                self._ungreeted.remove(sock)
                reader = self._readers.get(hello[len(MAGIC) :]) if hello.startswith(MAGIC) else None
                if reader and len(reader.sockets) < _LANES:
                    reader.sockets.append(sock)
                else:
                    reader = None
        return reader

    def _answer(self, sock: socket.socket, reader: _Reader) -> None:
        # A reader may idle for as long as it holds its lease.
        (count,) = struct.unpack("<I", _receive(sock, 4, float("inf")))
        if not 0 < count <= _LONGEST_REQUEST:
            raise ConnectionError(f"it asked for {count} pieces at once")
        for piece in struct.unpack(f"<{count}I", _receive(sock, 4 * count, self._stall)):
            if piece >= self._count:
                raise ConnectionError(f"it asked for piece {piece} of {self._count}")
            # Frozen readers must give the staging buffers back before healthy ones give up on us.
            with reader.buffers, self._access.borrow() as access:
                buffers = access(piece).outgoing(piece)
                _move(lambda part: sock.sendmsg(part, (), socket.MSG_NOSIGNAL), buffers, self._send_stall)


class TcpLink:
    transport = "tcp"
    lanes = _LANES if len(os.sched_getaffinity(0)) >= _LANES else 2
    staged = True

    def __init__(self, host: str, offer: peer_pb2.TcpOffer, stall: float) -> None:
        self._stall = stall
        self._sockets: list[socket.socket] = []
        try:
            for _ in range(self.lanes):
                self._sockets.append(sock := socket.create_connection((host, offer.port), timeout=stall))
                sock.sendall(MAGIC + offer.ticket)
                _prepare(sock)
        except (OSError, OverflowError) as error:
            self.close()
            raise _failure(error)(f"cannot connect to its data port {offer.port}: {error}") from None

    def read(self, lane: int, pieces: Sequence[int], access: Callable[[int], Access]) -> Iterator[int]:
        sock = self._sockets[lane]
        try:
            sock.sendall(struct.pack(f"<I{len(pieces)}I", len(pieces), *pieces), socket.MSG_NOSIGNAL)
            for piece in pieces:
                with access(piece).incoming(piece) as buffers:
                    _fill(sock, buffers, self._stall)
                yield piece
        except OSError as error:
            raise _failure(error)(f"reading over TCP failed: {error}") from None

    def abort(self) -> None:
        _shut(self._sockets)

    def close(self) -> None:
        for sock in self._sockets:
            sock.close()


def _failure(error: Exception) -> type[SourceError]:
    return ConnectionLostError if isinstance(error, ConnectionError) else SourceError


def _prepare(sock: socket.socket) -> None:
    """Blocking calls with a kernel timeout move a whole piece in one call; Python's timeouts would poll."""
    sock.settimeout(None)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TICK)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TICK)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # BBR paces with timers, which costs a third of the throughput on a short, fast path.
    if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")


def _shut(sockets: Sequence[socket.socket]) -> None:
    """Unlike close, shutdown wakes a thread that is blocked on the socket."""
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)


def _receive(sock: socket.socket, size: int, stall: float) -> bytes:
    buffer = bytearray(size)
    _fill(sock, [memoryview(buffer)], stall)
    return bytes(buffer)


def _fill(sock: socket.socket, buffers: list[memoryview], stall: float) -> None:
    _move(lambda part: sock.recvmsg_into(part, 0, socket.MSG_WAITALL)[0], buffers, stall)


def _move(call: Callable[[list[memoryview]], int], buffers: list[memoryview], stall: float) -> None:
    """Repeats a scatter or gather call until all of `buffers` has moved. Consumes the list."""
    at, moved_at = 0, time.monotonic()
    while at < len(buffers):
        try:
            moved = call(part := buffers[at : at + _IOV_MAX])
        except BlockingIOError:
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
