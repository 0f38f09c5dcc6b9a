"""Full digests of files. A host takes each once, and remembers it by the file's stamp."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint.stamps import stamp

log = logging.getLogger(__name__)

HASHING_THREADS = 8

_known: dict[str, str] = {}


def sha256(path: Path, progress: Callable[[int], None] = lambda nbytes: None) -> str:
    before, digest = (stamp(path), path.stat().st_mtime_ns), hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
            progress(len(block))
    if before != (stamp(path), path.stat().st_mtime_ns):
        raise IdentityError(f"{path} changed while it was being read. Wait for its writer to finish.")
    return digest.hexdigest()


def remembered_sha256(path: Path) -> str:
    if not (stamped := stamp(path)):
        return _read(path)
    if (key := f"{path.resolve()} {stamped}") not in _known:
        try:
            _known[key] = _from_users_cache(path, key)
        except (OSError, RuntimeError):  # No home folder, or a read-only one.
            _known[key] = _read(path)
    return _known[key]


def _from_users_cache(path: Path, key: str) -> str:
    """The lock lets one rank of a host do the reading."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "modelexpress", "sha256-v1")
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
