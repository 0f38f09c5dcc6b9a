"""The source's side: one data port, which serves every share of a worker.

After the TLS handshake, if there is one, a reader opens with MAGIC and its ticket, which names the share. Each request
is a count and that many piece numbers, as little-endian uint32, and the reply is those pieces' bytes in order. Readers
never name an address.
"""

import contextlib
import logging
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Iterator
from typing import NamedTuple

from modelexpress.access import tls
from modelexpress.errors import SettingsError
from modelexpress.pieces.channels import ChannelPool
from modelexpress.pieces.probe import SafeCopy
from modelexpress.pieces.store import PieceStore
from modelexpress.settings import Settings
from modelexpress.transport.ports import bind_address, first_free
from modelexpress.transport.tcp.sockets import prepare, receive, secured, send, shut
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

MAGIC = b"MXT1"
MOST_LANES = 4
_TICKET_BYTES = 16
_LONGEST_REQUEST = 4096
_MOST_UNGREETED = 64


class _Reader(NamedTuple):
    exporter: "TcpExporter"
    lanes: list[socket.socket]


class TcpServer:
    """Accepts connections, and hands each to the exporter that issued its ticket."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.port = settings, 0
        self.lock = threading.Lock()
        self.readers: dict[bytes, _Reader] = {}  # By ticket.
        self._ungreeted: list[socket.socket] = []
        self._listener: socket.socket | None = None
        self._closed = threading.Event()

    def listen(self, host: str) -> None:
        if self._listener is None:
            family, address = bind_address(host)
            self._listener = first_free(
                self.settings.worker_data_port, lambda port: socket.create_server((address, port), family=family)
            )
            self.port = self._listener.getsockname()[1]
            threading.Thread(target=self._accept, args=(self._listener,), name="mx-tcp", daemon=True).start()

    def close(self) -> None:
        with self.lock:
            self._closed.set()
            shut([self._listener] if self._listener else [])
            shut(self._ungreeted)

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while not self._closed.is_set():
                try:
                    sock = listener.accept()[0]
                    certificates = tls.for_server(self.settings)
                    sock = secured(sock, certificates.as_server[self.settings.tls_mutual] if certificates else None)
                except ConnectionError:
                    continue
                except (OSError, SettingsError):  # We are closed, or out of descriptors or certificates for now.
                    self._closed.wait(0.1)
                    continue
                with self.lock:
                    # Strangers that say nothing must not keep readers out, so the oldest makes room.
                    self._ungreeted.append(sock)
                    shut(self._ungreeted if self._closed.is_set() else self._ungreeted[:-_MOST_UNGREETED])
                threading.Thread(target=self._serve, args=(sock,), name="mx-tcp", daemon=True).start()

    def _serve(self, sock: socket.socket) -> None:
        with sock:
            reader = None
            try:
                reader = self._greet(sock)
                while reader:
                    reader.exporter.answer(sock)
            except OSError as error:
                log.debug("a reader's connection ended: %s", error)
                with self.lock:
                    shut(reader.lanes if reader else [])

    def _greet(self, sock: socket.socket) -> _Reader | None:
        """Returns None if the caller has no ticket, or already has all its lanes."""
        try:
            prepare(sock, self.settings.stall_timeout)
            hello = receive(sock, len(MAGIC) + _TICKET_BYTES, self.settings.stall_timeout)
        finally:
            with self.lock:
                self._ungreeted.remove(sock)
        with self.lock:
            reader = self.readers.get(hello[len(MAGIC) :]) if hello.startswith(MAGIC) else None
            if reader is None or len(reader.lanes) == MOST_LANES:
                return None
            reader.lanes.append(sock)
            reader.exporter.threads.append(threading.current_thread())
            return reader


class TcpExporter:
    """Sends the pieces of one share."""

    def __init__(self, store: PieceStore, server: TcpServer) -> None:
        tls.for_server(server.settings)  # Unusable certificates are reported at once.
        self.threads: list[threading.Thread] = []  # Those that may be reading the weights.
        self._server, self._count, self._channels = server, len(store.pieces), ChannelPool(store)
        self._is_closed = False

    @contextlib.contextmanager
    def admit(self, grant: peer_pb2.Grant) -> Iterator[None]:
        server, reader = self._server, _Reader(self, [])
        grant.tcp.port, grant.tcp.ticket = server.port, (ticket := secrets.token_bytes(_TICKET_BYTES))
        with server.lock:
            self.threads = [thread for thread in self.threads if thread.is_alive()]
            if not self._is_closed:
                server.readers[ticket] = reader
        try:
            yield
        finally:
            with server.lock:
                server.readers.pop(ticket, None)
                shut(reader.lanes)

    def close(self) -> None:
        with self._server.lock:
            self._is_closed, readers = True, self._server.readers
            for ticket in [ticket for ticket, reader in readers.items() if reader.exporter is self]:
                shut(readers.pop(ticket).lanes)
        for thread in self.threads:
            thread.join()

    def answer(self, sock: socket.socket) -> None:
        stall = self._server.settings.stall_timeout
        # A reader may idle for as long as it holds its lease.
        (count,) = struct.unpack("<I", receive(sock, 4, float("inf")))
        if not 0 < count <= _LONGEST_REQUEST:
            raise ConnectionError(f"it asked for {count} pieces at once")
        pieces = struct.unpack(f"<{count}I", receive(sock, 4 * count, stall))
        if max(pieces) >= self._count:
            raise ConnectionError(f"it asked for piece {max(pieces)} of {self._count}")
        # Frozen readers must give the staging buffers back before healthy ones give up on us.
        send_stall = stall / 3 if self._channels.is_limited else stall
        copying = contextlib.closing(SafeCopy()) if isinstance(sock, ssl.SSLSocket) else contextlib.nullcontext()
        with self._channels.borrow() as channels, copying as copy:
            channels.send(pieces, lambda buffers: send(sock, buffers, send_stall, copy))
