"""Finds the entries of a cache on disk."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from modelexpress.caches.kinds import Kind


class File(NamedTuple):
    path: str
    size: int
    modified_ns: int
    executable: bool

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> "File":
        return cls(path, status.st_size, status.st_mtime_ns, bool(status.st_mode & 0o100))


class Entry(NamedTuple):
    kind: Kind
    root: Path
    files: tuple[File, ...]


def entries(kind: Kind, root: Path, used: Sequence[str] = ()) -> Iterator[Entry]:
    """Never follows a link."""
    starts = {Path(folder).relative_to(root) for folder in used if Path(folder).is_relative_to(root)}
    for start in sorted(starts) if kind.only_used and Path() not in starts else [Path()]:
        for files in _groups(kind, root, "".join(f"{part}/" for part in start.parts)):
            yield Entry(kind, root, tuple(files))


def _groups(kind: Kind, root: Path, folder: str) -> Iterator[list[File]]:
    for path, file in _children(kind, root, folder):
        if file:
            yield [file]
        elif not kind.is_entry(path):
            yield from _groups(kind, root, f"{path}/")
        else:
            files = list(_files(kind, root, f"{path}/"))
            if any(re.fullmatch(kind.finished or ".*", file.path, re.DOTALL) for file in files):
                yield files


def _files(kind: Kind, root: Path, folder: str) -> Iterator[File]:
    for path, file in _children(kind, root, folder):
        yield from [file] if file else _files(kind, root, f"{path}/")


def _children(kind: Kind, root: Path, folder: str) -> list[tuple[str, File | None]]:
    """Regular files, and folders as None. Compilers add and remove files while we look."""
    found: list[tuple[str, File | None]] = []
    with contextlib.suppress(OSError), os.scandir(root / folder) as children:
        for child in children:
            if kind.skips(path := folder + child.name) or not path.isprintable():
                continue
            if child.is_dir(follow_symlinks=False):
                found.append((path, None))
            elif child.is_file(follow_symlinks=False):
                with contextlib.suppress(OSError):
                    found.append((path, File.of(path, child.stat(follow_symlinks=False))))
    return sorted(found, key=lambda child: child[0])
