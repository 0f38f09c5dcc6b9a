"""The reader's side: parallel sockets that read straight into the tensors. `server.py` describes the protocol."""

import contextlib
import os
import socket
import ssl
import struct
from collections.abc import Generator, Sequence

from modelexpress.access import tls
from modelexpress.errors import ConnectionLostError, SourceError
from modelexpress.pieces.channels import ChannelPool
from modelexpress.pieces.overlap import Overlap
from modelexpress.settings import Settings
from modelexpress.transport.tcp.server import MAGIC, MOST_LANES
from modelexpress.transport.tcp.sockets import fill, prepare, receive, secured, send, shut
from modelexpress.wire import peer_pb2


class TcpLink:
    transport = "tcp"
    lanes = MOST_LANES if len(os.sched_getaffinity(0)) >= MOST_LANES else 2

    def __init__(
        self,
        host: str,
        offer: peer_pb2.TcpOffer,
        settings: Settings,
        channels: ChannelPool,
        overlap: Overlap | None = None,
    ) -> None:
        self._channels, self._overlap = channels, overlap
        self._stall = settings.stall_timeout
        with contextlib.ExitStack() as opened:
            self._sockets = [opened.enter_context(_connect(host, offer, settings)) for _ in range(self.lanes)]
            opened.pop_all()

    def read(self, lane: int, pieces: Sequence[int]) -> Generator[Sequence[int], None, None]:
        sock = self._sockets[lane]
        theirs = [self._overlap.their_number[piece] for piece in pieces] if self._overlap else pieces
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


def _connect(host: str, offer: peer_pb2.TcpOffer, settings: Settings) -> socket.socket:
    certificates, stall = tls.for_client(settings), settings.stall_timeout
    try:
        with contextlib.ExitStack() as opened:
            sock = opened.enter_context(socket.create_connection((host, offer.port), timeout=stall))
            sock = opened.enter_context(secured(sock, certificates.as_client if certificates else None))
            prepare(sock, stall)
            send(sock, [memoryview(MAGIC + offer.ticket)], stall)
            opened.pop_all()
    except (OSError, OverflowError, UnicodeError) as error:
        raise _failure(error)(f"cannot connect to its data port {offer.port}: {error}") from None
    return sock


def read_first_byte(host: str, offer: peer_pb2.TcpOffer, settings: Settings) -> None:
    """Proves the data path to a source, whatever it holds."""
    with _connect(host, offer, settings) as sock:
        try:
            send(sock, [memoryview(struct.pack("<II", 1, 0))], settings.stall_timeout)
            receive(sock, 1, settings.stall_timeout)
        except OSError as error:
            raise SourceError(f"its data port {offer.port} sent nothing: {error}") from None


def _failure(error: Exception) -> type[SourceError]:
    return ConnectionLostError if isinstance(error, ConnectionError | ssl.SSLEOFError) else SourceError
