"""Reads a holder's file on this host straight into the tensors, or into the pinned buffers of a GPU."""

import contextlib
import os
import stat
from collections.abc import Generator, Sequence
from itertools import groupby

from modelexpress.errors import SourceError
from modelexpress.pieces.channels import ChannelPool
from modelexpress.pieces.overlap import Overlap
from modelexpress.pieces.regions import Wire
from modelexpress.pieces.store import PieceStore
from modelexpress.transport.nixl.reach import host_label
from modelexpress.transport.tcp.sockets import move_all
from modelexpress.wire import peer_pb2

# The header is MAGIC, the nonce, and zeros up to a whole page.
MAGIC, NONCE_BYTES, HEADER_BYTES = b"modelexpress pieces\n", 16, 4096


class FileExporter:
    """Offers nothing for a store that is not in a file."""

    def __init__(self, store: PieceStore) -> None:
        self._store = store

    def admit(self, grant: peer_pb2.Grant) -> contextlib.AbstractContextManager[object]:
        if offer := self._store.file_offer():
            grant.file.CopyFrom(offer)
            grant.file.host = host_label()
        return contextlib.nullcontext()

    def close(self) -> None:
        """A reader's descriptor keeps the file alive for as long as it is needed."""


class FileLink:
    transport = "file"
    # A disk needs several requests at once to reach its speed.
    lanes = min(max(len(os.sched_getaffinity(0)), 2), 8)

    def __init__(self, offer: peer_pb2.FileOffer, overlap: Overlap, channels: ChannelPool) -> None:
        self._channels, self._their_number, self._is_aborted = channels, overlap.their_number, False
        self._starts: list[int] = (HEADER_BYTES + overlap.placement.piece_starts()).tolist()
        self._descriptor = _open(offer)

    def read(self, lane: int, pieces: Sequence[int]) -> Generator[Sequence[int], None, None]:
        with self._channels.borrow() as channels:
            # Pieces that follow each other in the file are read in one go.
            for _, group in groupby(enumerate(pieces), lambda pair: self._their_number[pair[1]] - pair[0]):
                run = [piece for _, piece in group]
                yield from channels.receive(run, self._reader(self._starts[self._their_number[run[0]]]))

    def _reader(self, offset: int) -> Wire:
        def read_some(buffers: list[memoryview]) -> int:
            nonlocal offset
            if self._is_aborted:
                raise SourceError("reading its file was stopped")
            try:
                count = os.preadv(self._descriptor, buffers, offset)
            except OSError as error:
                raise SourceError(f"reading its file failed: {error.strerror}") from None
            if not count:
                raise SourceError("its file is cut short")
            offset += count
            return count

        return lambda buffers: move_all(read_some, buffers)

    def abort(self) -> None:
        self._is_aborted = True

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def _open(offer: peer_pb2.FileOffer) -> int:
    """The source chooses the path, so nothing but a holder's file is read, and no device is even opened."""
    path = os.fsdecode(offer.path[:4096])
    with contextlib.ExitStack() as opened:
        try:
            if stat.S_ISREG(os.stat(path).st_mode) and len(offer.nonce) == NONCE_BYTES:
                opened.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                if os.pread(descriptor, len(MAGIC) + NONCE_BYTES, 0) == MAGIC + offer.nonce:
                    opened.pop_all()
                    return descriptor
            cause = "it is another file here"
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else "it is no path"
    raise SourceError(f"cannot read {path}: {cause}. Mount the holder's folder here, at the same path")
