"""Full digests of files. A host takes each once, and remembers it by the state of the file's inode."""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint.inodes import inode_state

log = logging.getLogger(__name__)

HASHING_THREADS = 8


def sha256(path: Path, progress: Callable[[int], None] = lambda nbytes: None) -> str:
    before, digest = (inode_state(path), path.stat().st_mtime_ns), hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
            progress(len(block))
    if before != (inode_state(path), path.stat().st_mtime_ns):
        raise IdentityError(f"{path} changed while it was being read. Wait for its writer to finish.")
    return digest.hexdigest()


def remembered_sha256(path: Path) -> str:
    if state := inode_state(path):
        for folder in (_users_cache, _private_temporary_folder):
            with contextlib.suppress(OSError, RuntimeError):  # A container may have no home folder, or a read-only one.
                return _remembered_in(folder() / "sha256-v1", path, f"{path.resolve()} {state}")
    return _read(path)


def _users_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "modelexpress")


def _private_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"modelexpress-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"another user could write digests to {folder}")
    return folder


def _remembered_in(cache: Path, path: Path, key: str) -> str:
    """The lock lets one rank of a host do the reading."""
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / hashlib.sha256(os.fsencode(key)).hexdigest()).open("a+", errors="replace") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        if len(digest := note.read()) != 64:
            digest = _read(path)
            note.truncate(0)
            note.write(digest)
        return digest


def _read(path: Path) -> str:
    log.info("reading all of %s, to check it against its recorded digest", path)
    return sha256(path)
