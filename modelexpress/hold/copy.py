"""One shard or archive on disk. docs/holders.md has the format."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import xxhash
from google.protobuf.message import DecodeError

from modelexpress import limits, p2p_pb2
from modelexpress.errors import DiskError, IdentityError, SourceError
from modelexpress.hold.store import FileStore
from modelexpress.identity.source import short_digest
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.pull.progress import Receipts
from modelexpress.registry import labels
from modelexpress.registry.convert import from_wire
from modelexpress.transport.file import HEADER_BYTES, MAGIC, NONCE_BYTES
from modelexpress.wire import peer_pb2

PARTIAL = ".partial"
_RECORD, _PIECES = "record", "pieces"


class Key(NamedTuple):
    """One copy is kept of each."""

    source_id: str
    rank: int
    variant: str  # What else must match for a target to use it: the layout of weights, or the slots of an archive.

    @classmethod
    def of(cls, source_id: str, rank: int, notes: Mapping[str, str]) -> "Key":
        return cls(source_id, rank, notes.get(labels.SLOTS) or notes.get(labels.LAYOUT, ""))

    def covers(self, other: "Key") -> bool:
        return self[:2] == other[:2] and set(other.variant.split()) <= set(self.variant.split())


class Copy:
    def __init__(self, parent: Path, record: peer_pb2.Record) -> None:
        """Touches no file. Raises SourceError if the record is malformed."""
        description = record.description
        try:
            self.identity = from_wire(p2p_pb2.SourceIdentity.FromString(description.identity))
        except (DecodeError, IdentityError):
            raise SourceError("it does not state its exact identity") from None
        self.record, self.manifest = record, Manifest.from_wire(description.manifest)
        self.store = FileStore(record, self.manifest)
        notes = {**record.notes, labels.LAYOUT: self.manifest.layout_digest}
        self.key = Key.of(self.identity.mx_source_id, description.rank, notes)
        self.nbytes = HEADER_BYTES + self.store.pieces.nbytes + DIGEST_BYTES + record.ByteSize()
        self.name = f"{self.key.source_id}-{self.key.rank}-{self.manifest.id}-{short_digest(self.key.variant)}"
        self._parent, self.is_whole, self.is_open = parent, False, False
        self.used = 0.0  # In seconds since 1970.
        self.damage = ""
        self._stamp: object = None

    def __str__(self) -> str:
        return f"{self.identity.model_name} {self.key.source_id} rank {self.key.rank}"

    @property
    def folder(self) -> Path:
        return self._parent / (self.name if self.is_whole else self.name + PARTIAL)

    @classmethod
    def read(cls, folder: Path) -> "Copy":
        try:
            with open(folder / _RECORD, "rb") as file:
                digest, record = file.read(DIGEST_BYTES), file.read(limits.MESSAGE_BYTES)
            if digest != xxhash.xxh3_128_digest(record):
                raise DiskError("its record does not fit its digest")
            copy = cls(folder.parent, peer_pb2.Record.FromString(record))
            copy.is_whole, copy.used = not folder.name.endswith(PARTIAL), folder.stat().st_mtime
        except (OSError, DecodeError, SourceError) as error:
            raise DiskError(f"cannot read its record: {error}") from None
        if copy.folder != folder:
            raise DiskError("its record is another copy's")
        return copy

    def open(self, on_damage: Callable[[str], None]) -> None:
        """For serving. The pieces are checked as they are read."""
        self.close()
        self.store.open(open(path := self.folder / _PIECES, "r+b", buffering=0), path, on_damage)  # noqa: SIM115
        self.store.on_read, self.is_open, self.damage = lambda: self.use(time.time()), True, ""

    def open_to_fill(self, on_damage: Callable[[str], None]) -> Receipts:
        """Returns the pieces that an earlier try has left intact. A full disk shows here, before any is pulled."""
        self.folder.mkdir(parents=True, exist_ok=True)
        had_pieces = (self.folder / _PIECES).exists()
        self._write_record()
        with open(self.folder / _PIECES, "r+b" if had_pieces else "wb") as file:
            file.write(MAGIC + secrets.token_bytes(NONCE_BYTES))
            file.truncate(size := HEADER_BYTES + self.store.pieces.nbytes)
            os.posix_fallocate(file.fileno(), 0, size)
        self.open(on_damage)
        found = enumerate(self.store.digests(range(self.manifest.count)) if had_pieces else ())
        return {piece: (digest, "", "") for piece, digest in found if digest == self.manifest[piece]}

    def _write_record(self) -> None:
        record = self.record.SerializeToString()
        with open(self.folder / _RECORD, "wb") as file:
            file.write(xxhash.xxh3_128_digest(record) + record)
            file.flush()
            os.fsync(file.fileno())

    def make_whole(self) -> None:
        with open(self.folder / _PIECES, "rb") as file:
            os.fsync(file.fileno())
        self.folder.rename(self._parent / self.name)
        self.is_whole, self.store.path, self._stamp = True, self._parent / self.name / _PIECES, None
        self.has_changed()

    def set_aside(self) -> None:
        """Keeps the intact pieces of a damaged copy, so that only the others are pulled again."""
        self.close()
        whole, self.is_whole = self.folder, False
        with contextlib.suppress(OSError):
            whole.rename(self.folder)

    def has_changed(self) -> bool:
        """Whether anyone has written to its files since the last call. The first call says yes."""
        stamp = None
        with contextlib.suppress(OSError):
            found = [(self.folder / name).stat() for name in (_RECORD, _PIECES)]
            stamp = [(file.st_ino, file.st_size, file.st_ctime_ns) for file in found]
        before, self._stamp = self._stamp, stamp
        return stamp is None or stamp != before

    def check(self) -> None:
        """Reads all of it back as a restart would, and raises if it is damaged."""
        stored = Copy.read(self.folder)
        try:
            stored.open(lambda cause: None)
            with contextlib.closing(stored), open(stored.store.path, "rb") as file:
                if file.read(len(MAGIC) + NONCE_BYTES) != MAGIC + self.store.nonce:
                    raise DiskError("the header of its file has changed")
                for piece in range(self.manifest.count):
                    if self.is_open and stored.store.digests([piece]) != [self.manifest[piece]]:
                        raise DiskError(f"piece {piece} does not fit its digest")
        except OSError as error:
            raise DiskError(f"cannot read its file: {error.strerror}") from None

    def use(self, when: float) -> None:
        """The folder's time carries this over a restart."""
        if when > self.used:
            self.used = when
            with contextlib.suppress(OSError):
                os.utime(self.folder, (when, when))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.store.release()

    def delete(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)
