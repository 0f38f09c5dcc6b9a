"""Parallel sockets that read straight into the tensors.

After the TLS handshake, if there is one, a reader opens with MAGIC and its ticket. Each request is a count and
that many piece numbers, as little-endian uint32, and the reply is those pieces' bytes in order. Readers never name
an address.
"""

import contextlib
import logging
import os
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

from modelexpress.access import tls
from modelexpress.errors import ConnectionLostError, SettingsError, SourceError
from modelexpress.model.channels import ChannelPool
from modelexpress.model.weights import Weights
from modelexpress.pieces.probe import SafeCopy
from modelexpress.settings import Settings
from modelexpress.transport.ports import bind_address, first_free
from modelexpress.transport.tcp.sockets import fill, prepare, receive, secured, send, shut
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

MAGIC = b"MXT1"
_TICKET_BYTES = 16
_LANES = 4
_LONGEST_REQUEST = 4096
_MOST_UNGREETED = 64


class TcpExporter:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        self._count = len(weights.pieces)
        self._settings = settings
        self._stall = stall = settings.stall_timeout
        self._context()  # Unusable certificates are reported at once.
        self._channels = ChannelPool(weights)
        self._lock = threading.Lock()
        # Frozen readers must give the staging buffers back before healthy ones give up on us.
        self._send_stall = stall / 3 if self._channels.is_limited else stall
        self._readers: dict[bytes, list[socket.socket]] = {}  # The lanes of each ticket.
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
        lanes: list[socket.socket] = []
        with self._lock:
            self._readers[ticket] = lanes
        try:
            yield
        finally:
            with self._lock:
                self._readers.pop(ticket, None)
                shut(lanes)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            shut([self._listener] if self._listener else [])
            for sockets in (self._ungreeted, *self._readers.values()):
                shut(sockets)
            self._readers.clear()
        for thread in self._threads:
            thread.join()

    def _context(self) -> ssl.SSLContext | None:
        certificates = tls.for_server(self._settings)
        return certificates.as_server[self._settings.tls_mutual] if certificates else None

    def _spawn(self, job: Callable[[socket.socket], None], sock: socket.socket) -> None:
        thread = threading.Thread(target=job, args=(sock,), name="mx-tcp", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while not self._closed.is_set():
                try:
                    sock = secured(listener.accept()[0], self._context())
                except ConnectionError:
                    continue
                except (OSError, SettingsError):  # Closed, or out of descriptors or certificates for now.
                    self._closed.wait(0.1)
                    continue
                with self._lock:
                    if self._closed.is_set():
                        sock.close()
                        return
                    # Strangers that say nothing must not keep readers out, so the oldest makes room.
                    self._ungreeted.append(sock)
                    shut(self._ungreeted[:-_MOST_UNGREETED])
                    self._spawn(self._serve, sock)

    def _serve(self, sock: socket.socket) -> None:
        with sock:
            lanes: list[socket.socket] = []
            try:
                lanes = self._greet(sock)
                while lanes:
                    self._answer(sock)
            except OSError as error:
                log.debug("a reader's connection ended: %s", error)
                with self._lock:
                    shut(lanes)

    def _greet(self, sock: socket.socket) -> list[socket.socket]:
        """All the lanes of this socket's reader, or none if it is not admitted."""
        hello = b""
        try:
            prepare(sock, self._stall)
            hello = receive(sock, len(MAGIC) + _TICKET_BYTES, self._stall)
        finally:
            with self._lock:
                self._ungreeted.remove(sock)
                lanes = self._readers.get(hello[len(MAGIC) :]) if hello.startswith(MAGIC) else None
                if lanes is not None and len(lanes) < _LANES:
                    lanes.append(sock)
                else:
                    lanes = []
        return lanes

    def _answer(self, sock: socket.socket) -> None:
        # A reader may idle for as long as it holds its lease.
        (count,) = struct.unpack("<I", receive(sock, 4, float("inf")))
        if not 0 < count <= _LONGEST_REQUEST:
            raise ConnectionError(f"it asked for {count} pieces at once")
        pieces = struct.unpack(f"<{count}I", receive(sock, 4 * count, self._stall))
        if max(pieces) >= self._count:
            raise ConnectionError(f"it asked for piece {max(pieces)} of {self._count}")
        copying = contextlib.closing(SafeCopy()) if isinstance(sock, ssl.SSLSocket) else contextlib.nullcontext()
        with self._channels.borrow() as channels, copying as copy:
            channels.send(pieces, lambda buffers: send(sock, buffers, self._send_stall, copy))


class TcpLink:
    transport = "tcp"
    lanes = _LANES if len(os.sched_getaffinity(0)) >= _LANES else 2

    def __init__(
        self, host: str, offer: peer_pb2.TcpOffer, settings: Settings, channels: ChannelPool, first: int = 0
    ) -> None:
        """`first` is our number for the source's first piece."""
        self._channels, self._first = channels, first
        self._stall = stall = settings.stall_timeout
        certificates = tls.for_client(settings)
        self._sockets: list[socket.socket] = []
        try:
            for _ in range(self.lanes):
                sock = socket.create_connection((host, offer.port), timeout=stall)
                self._sockets.append(sock := secured(sock, certificates.as_client if certificates else None))
                prepare(sock, stall)
                send(sock, [memoryview(MAGIC + offer.ticket)], stall)
        except (OSError, OverflowError, UnicodeError) as error:
            self.close()
            raise _failure(error)(f"cannot connect to its data port {offer.port}: {error}") from None

    def read(self, lane: int, pieces: Sequence[int]) -> Generator[Sequence[int], None, None]:
        sock, theirs = self._sockets[lane], [piece - self._first for piece in pieces]
        try:
            with self._channels.borrow() as channels:
                send(sock, [memoryview(struct.pack(f"<I{len(pieces)}I", len(pieces), *theirs))], self._stall)
                yield from channels.receive(pieces, lambda buffers: fill(sock, buffers, self._stall))
        except OSError as error:
            raise _failure(error)(f"reading over TCP failed: {error}") from None

    def abort(self) -> None:
        shut(self._sockets)

    def close(self) -> None:
        for sock in self._sockets:
            sock.close()


def _failure(error: Exception) -> type[SourceError]:
    return ConnectionLostError if isinstance(error, ConnectionError | ssl.SSLEOFError) else SourceError
