"""Caches as one run of bytes. proto/artifacts.proto has the format."""

import io
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from modelexpress import limits
from modelexpress.caches.scan import Entry, File
from modelexpress.errors import CacheError
from modelexpress.identity.checkpoint.files import is_inside
from modelexpress.pieces.store import BufferStore
from modelexpress.wire.artifacts_pb2 import CacheIndex

ARCHIVE_VERSION = 1
_LENGTH = struct.Struct("<Q")
_INDEX_BYTES_PER_FILE = 32  # Besides its path.


class Cache(NamedTuple):
    kind: str
    root: str
    files: list[tuple[File, memoryview]]


def within_limits(entries: Iterable[Entry]) -> list[Entry]:
    """The engine's own caches first, and then the newest entries."""
    kept, count, nbytes = set(), 0, 1 << 20
    entries = list(entries)
    for entry in sorted(entries, key=lambda e: (not e.kind.follows_engine, -max(f.modified_ns for f in e.files))):
        size = sum(file.size + len(file.path.encode()) + _INDEX_BYTES_PER_FILE for file in entry.files)
        if count + len(entry.files) <= limits.CACHE_FILES and nbytes + size <= limits.CACHE_BYTES:
            kept.add(entry)
            count, nbytes = count + len(entry.files), nbytes + size
    return [entry for entry in entries if entry in kept]


def empty(nbytes: int) -> BufferStore:
    return BufferStore("the archive", nbytes)


def pack(entries: list[Entry]) -> BufferStore:
    """Raises if a file is not as it was found."""
    index, files = CacheIndex(version=ARCHIVE_VERSION), []
    for kind, root, found in entries:
        if not index.caches or index.caches[-1].kind != kind.name:
            index.caches.add(kind=kind.name, root=str(root))
        for file in found:
            index.caches[-1].files.add(**file._asdict())
            files.append((root, file))
    head = _LENGTH.pack(index.ByteSize()) + index.SerializeToString()
    archive = empty(len(head) + sum(file.size for _, file in files))
    view = archive.buffer
    view[: len(head)], rest = head, view[len(head) :]
    for root, file in files:
        _read(root, file, rest[: file.size])
        rest = rest[file.size :]
    return archive


def pack_files(contents: Mapping[str, bytes | Path]) -> BufferStore:
    """Equal files give an equal archive on every host, so it holds neither their folder nor their times."""
    index = CacheIndex(version=ARCHIVE_VERSION)
    files = index.caches.add(kind="files", root="/files").files
    for name, content in sorted(contents.items()):
        files.add(path=name, size=len(content) if isinstance(content, bytes) else content.stat().st_size)
    head = _LENGTH.pack(index.ByteSize()) + index.SerializeToString()
    nbytes = len(head) + sum(file.size for file in files)
    limits.check("the size of the files", nbytes, limits.CACHE_BYTES, CacheError)
    view = (archive := empty(nbytes)).buffer
    view[: len(head)], rest = head, view[len(head) :]
    for file in files:
        content, into, rest = contents[file.path], rest[: file.size], rest[file.size :]
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as handle:
            if handle.readinto(into) != file.size or handle.read(1):
                raise CacheError(f"{file.path} changed while it was being read")
    return archive


def unpack_files(archive: memoryview) -> dict[str, memoryview]:
    return {file.path: content for cache in unpack(archive) for file, content in cache.files}


def _read(root: Path, file: File, into: memoryview) -> None:
    try:
        with open(os.open(root / file.path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as handle:
            if handle.readinto(into) == file.size and File.of(file.path, os.fstat(handle.fileno())) == file:
                return
    except OSError as error:
        raise CacheError(f"cannot read {root / file.path}: {error.strerror}") from None
    raise CacheError(f"{root / file.path} changed while it was being read")


def unpack(archive: memoryview) -> list[Cache]:
    """Checks all of it before anything is written."""
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(archive)[0]
        limits.check("the size of its index", start, limits.MESSAGE_BYTES, CacheError)
        index = CacheIndex.FromString(bytes(archive[_LENGTH.size : start]))
    except (struct.error, DecodeError):
        raise CacheError("its index is malformed") from None
    if index.version != ARCHIVE_VERSION:
        raise CacheError(f"it has format version {index.version}, and ours has {ARCHIVE_VERSION}")
    limits.check("its number of files", sum(len(cache.files) for cache in index.caches), limits.CACHE_FILES, CacheError)
    if start + sum(file.size for cache in index.caches for file in cache.files) != len(archive):
        raise CacheError("its files do not add up to its size")
    caches = []
    for cache in index.caches:
        if not cache.root.startswith("/") or not cache.root.strip("/"):
            raise CacheError(f"{cache.root[:200]!r} is not the path of a cache")
        caches.append(Cache(cache.kind, cache.root, []))
        for file in cache.files:
            if not is_inside(file.path):
                raise CacheError(f"the path {file.path[:200]!r} does not stay inside its cache")
            found = File(file.path, file.size, file.modified_ns, file.executable)
            caches[-1].files.append((found, archive[start : start + file.size]))
            start += file.size
    return caches
