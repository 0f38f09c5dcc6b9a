"""A store whose pieces lie one after another in a file. It holds only small buffers, however large the file is."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import xxhash

from modelexpress.errors import DiskError, SourceError
from modelexpress.pieces.cutting import Pieces
from modelexpress.pieces.fragments import running_total
from modelexpress.pieces.layout import Layout
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.overlap import Placement
from modelexpress.pieces.regions import HOST_DEVICE, Channel, Spans, Wire
from modelexpress.pieces.store import PieceStore
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.transport.file import HEADER_BYTES, MAGIC, NONCE_BYTES
from modelexpress.wire import peer_pb2

_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class _OpaqueLayout(Layout):
    """Passed on unread, so that a holder can keep the layouts of other releases."""

    message: peer_pb2.Layout

    def to_wire(self) -> peer_pb2.Layout:
        return self.message


class _PiecesAsCut(Pieces):
    """As the source has cut them."""

    def __init__(self, placement: Placement, parts: peer_pb2.Parts) -> None:
        self.span, self.offset, self.length = placement.span, placement.offset, placement.length
        self.first, self._first = placement.first, placement.first.tolist()
        self.size = np.diff(placement.piece_starts()).tolist()
        self.region, self.nbytes, self.piece_size = [0] * len(self.size), sum(self.size), max(self.size, default=1)
        counts = (len(part.piece_digests) // DIGEST_BYTES for part in parts.parts)
        self.parts = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


class FileStore(PieceStore):
    """It has no file until `open`."""

    def __init__(self, record: peer_pb2.Record, manifest: Manifest) -> None:
        placement = Placement.from_wire(record.placement)
        pieces, zeros = _PiecesAsCut(placement, record.parts), np.zeros_like(placement.size)
        if not len(pieces) == manifest.count > 0 or placement.first[0] or placement.length.sum(dtype=float) > 2**56:
            raise SourceError("its manifest does not fit its pieces")
        layout = _OpaqueLayout({}, [], [], zeros[:0], record.layout)
        self._file = _File(pieces, manifest)
        super().__init__(layout, Spans(zeros, zeros, placement.size), pieces, [self._file])
        self.path, self.nonce = Path(), b""
        self.on_read: Callable[[], None] = lambda: None

    def open(self, file: io.FileIO, path: Path, on_damage: Callable[[str], None]) -> None:
        self._file.file, self._file.on_damage, self.path = file, on_damage, path
        self.nonce = os.pread(file.fileno(), NONCE_BYTES, len(MAGIC))

    def file_offer(self) -> peer_pb2.FileOffer:
        self.on_read()
        return peer_pb2.FileOffer(path=os.fsencode(self.path), nonce=self.nonce)

    def names_in(self, piece: int) -> str:
        return "a holder's copy"


class _File:
    """A region that is its own channel."""

    device, is_staged, is_mappable = HOST_DEVICE, False, False
    file: io.FileIO
    on_damage: Callable[[str], None]

    def __init__(self, pieces: Pieces, manifest: Manifest) -> None:
        self._pieces, self._manifest = pieces, manifest
        self._starts = HEADER_BYTES + running_total(pieces.length)  # Of the fragments.

    def channel(self) -> Channel:
        return self

    def _steps(self, run: slice, buffer: memoryview) -> Iterator[tuple[int, memoryview]]:
        start, end = self._starts[[run.start, run.stop]].tolist()
        return ((at, buffer[: end - at]) for at in range(start, end, len(buffer)))

    def _read(self, run: slice, buffer: memoryview) -> Iterator[memoryview]:
        for at, part in self._steps(run, buffer):
            try:
                count = os.preadv(self.file.fileno(), [part], at)
            except (OSError, ValueError) as error:  # The second is for a file that was closed meanwhile.
                raise DiskError(f"cannot read its file: {error}") from None
            if count < len(part):
                raise DiskError("its file is cut short")
            yield part

    def digests(self, runs: Sequence[slice]) -> list[bytes]:
        buffer = memoryview(bytearray(_BUFFER_BYTES))
        return [self._digests_so_far(run, buffer)[-1] for run in runs]

    def _digests_so_far(self, run: slice, buffer: memoryview) -> list[bytes]:
        digest, digests = xxhash.xxh3_128(), []
        for part in self._read(run, buffer):
            digest.update(part)
            digests.append(digest.digest())
        return digests

    def send(self, pieces: Sequence[int], send: Wire) -> None:
        buffer = memoryview(bytearray(_BUFFER_BYTES))
        try:
            for piece in pieces:
                for part in self._checked(piece, buffer):
                    send([part])
        except DiskError as error:
            self.on_damage(str(error))
            raise ConnectionError(error) from None

    def _checked(self, piece: int, buffer: memoryview) -> Iterator[memoryview]:
        """No byte leaves before its whole piece has passed. A piece that outgrows the buffer is read a second time."""
        run, damage = self._pieces.fragments(piece), DiskError(f"piece {piece} does not fit its digest")
        passed, digest = self._digests_so_far(run, buffer), xxhash.xxh3_128()
        if passed[-1] != self._manifest[piece]:
            raise damage
        if len(passed) == 1:
            yield buffer[: self._pieces.size[piece]]
            return
        for part, expected in zip(self._read(run, buffer), passed, strict=True):
            digest.update(part)
            if digest.digest() != expected:
                raise damage
            yield part

    def receive(self, pieces: Sequence[int], fill: Wire) -> Iterator[Sequence[int]]:
        """The pull's own check then reads back what was written."""
        buffer = memoryview(bytearray(_BUFFER_BYTES))
        for piece in pieces:
            for at, part in self._steps(self._pieces.fragments(piece), buffer):
                fill([part])
                self._write(part, at)
            yield [piece]

    def _write(self, part: memoryview, at: int) -> None:
        try:
            while part:
                count = os.pwrite(self.file.fileno(), part, at)
                part, at = part[count:], at + count
        except OSError as error:
            raise DiskError(f"cannot write its file: {error.strerror}") from None

    def allocations(self) -> list[tuple[int, int]]:
        return []

    def synchronize(self) -> None:
        """Every reader sees a write once its call has returned."""

    def prepare_to_fill(self) -> None:
        """The file's space was reserved when it was made."""

    def free_scratch(self) -> None:
        """Each call has its own buffer."""

    def release(self) -> None:
        self.file.close()
