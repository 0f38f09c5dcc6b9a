"""Puts an archive's entries into this host's caches, each whole or not at all, and over nothing."""

import contextlib
import errno
import json
import logging
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from modelexpress.caches.archive import Cache
from modelexpress.caches.kinds import STAGING_PREFIX, Kind
from modelexpress.errors import CacheError
from modelexpress.text import plain

log = logging.getLogger(__name__)

# Writing takes seconds, so a staging folder of this age is a dead process's.
_ABANDONED_SECONDS = 3600
_TAKEN = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR)


def install(caches: list[Cache], roots: Mapping[Kind, Path]) -> dict[str, int]:
    """The number of new files of each kind. Kinds that we do not know, or that cannot move here, are left out."""
    kinds = {kind.name: kind for kind in roots}
    usable = [(kinds[cache.kind], cache) for cache in caches if cache.kind in kinds]
    usable = [(kind, cache) for kind, cache in usable if kind.is_movable or cache.root == str(roots[kind])]
    relocate = _relocation({cache.root: str(roots[kind]) for kind, cache in usable})
    added, failures = {}, []
    for kind, cache in usable:  # One read-only folder, such as a home, must not cost the others.
        try:
            with _staging(roots[kind]) as folder:
                _write(kind, cache, folder, relocate)
                added[kind.name] = _merge(kind, folder, roots[kind], "")
        except (OSError, OverflowError) as error:
            failures.append(f"cannot write to the {kind.name} cache: {error}")
    if failures and not added:
        raise CacheError("; ".join(failures))
    if failures:
        log.warning('some caches not installed: reason="%s"', plain("; ".join(failures)))
    return added


def _relocation(moves: Mapping[str, str]) -> Callable[[bytes], bytes]:
    spellings = {
        spell(f"{old}/").encode(): spell(f"{new}/").encode()
        for old, new in moves.items()
        for spell in (str, lambda text: json.dumps(text)[1:-1])
    }
    pattern = re.compile(b"|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda match: spellings[match[0]], text)


@contextlib.contextmanager
def _staging(root: Path) -> Iterator[Path]:
    """Inside the cache, since a rename cannot cross file systems."""
    root.mkdir(parents=True, exist_ok=True)
    for other in root.glob(f"{STAGING_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - other.lstat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=root, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _write(kind: Kind, cache: Cache, folder: Path, relocate: Callable[[bytes], bytes]) -> None:
    for file, content in cache.files:
        if kind.skips(file.path):
            continue
        (path := folder / file.path).parent.mkdir(parents=True, exist_ok=True)
        with open(
            os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if file.executable else 0o666), "wb"
        ) as out:
            out.write(relocate(bytes(content)) if re.fullmatch(kind.rewritten, file.path) else content)
        os.utime(path, ns=(file.modified_ns,) * 2)  # Ninja rebuilds a file that is older than its inputs.


def _merge(kind: Kind, staged: Path, root: Path, folder: str) -> int:
    """Neither a link nor a rename replaces what has content, so two installs, or a compiler, can work at once."""
    added = 0
    for name in os.listdir(staged / folder):
        ours, place = staged / folder / name, root / folder / name
        count = sum(len(files) for _, _, files in os.walk(ours)) or 1
        try:
            os.rename(ours, place) if ours.is_dir() else os.link(ours, place)
            added += count
        except OSError as error:
            if error.errno not in _TAKEN:
                raise
            # A link here could lead out of the cache.
            if ours.is_dir() and stat.S_ISDIR(place.lstat().st_mode) and not kind.is_entry(folder + name):
                added += _merge(kind, staged, root, f"{folder}{name}/")
    return added
