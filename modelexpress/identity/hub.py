"""Reads the records that the Hub's client keeps of its downloads, and decides whether they still hold.

A record names a commit only while the files are as the client left them. Their change times show that.
"""

import glob
import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelexpress.identity.files import decides_weights
from modelexpress.identity.hashes import HASHING_THREADS, remembered_sha256
from modelexpress.identity.source import short_digest
from modelexpress.identity.stamps import has_real_change_time

COMMIT = "[0-9a-f]{40}"
SNAPSHOT = re.compile(rf".*/models--(?P<repo>[^/]+)/snapshots/(?P<commit>{COMMIT})")
_RECORDS = Path(".cache", "huggingface", "download")
_RECORD = re.compile(rf"({COMMIT})\s+\S+\s+([0-9]+\.?[0-9]*)\s*".encode())
_USUAL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# The client writes a file, moves it into place and links it without a pause, so these times lie close together.
_ARRIVAL_SECONDS = 10


def cached_snapshot(repo: str, commit: str, cache: str | None) -> Path:
    """Where an engine finds a Hub model's files, whether or not they are there yet."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(cache or HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots", commit)


def is_untouched_snapshot(snapshot: Path, names: list[str]) -> bool:
    if not all(_was_linked_on_arrival(snapshot, name) for name in names):
        return False
    links = [snapshot / name for name in names]
    # The client moves a file after writing it. Without a trace of that, this may be a quick copy of an edited cache.
    if any(link.stat().st_ctime_ns > link.stat().st_mtime_ns for link in links):
        return True
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return all(pool.map(_fits_its_blobs_name, links))


def _was_linked_on_arrival(snapshot: Path, name: str) -> bool:
    link = snapshot / name
    # An archive, an image and a copy that keeps times all set a folder's time, which the client never does.
    if not link.is_symlink() or link.parent.stat().st_ctime_ns != link.parent.stat().st_mtime_ns:
        return False
    blob = Path(os.path.normpath(link.parent / link.readlink()))
    if blob.parent != snapshot.parent.parent / "blobs":
        return False
    # A later commit links a blob again without checking it, so the first link dates the download.
    links = [other for other in snapshot.parent.glob(f"*/{glob.escape(name)}") if other.is_symlink()]
    linked_at = min(other.lstat().st_ctime for other in links if other.readlink() == link.readlink())
    return linked_at - blob.lstat().st_ctime < _ARRIVAL_SECONDS and _is_as_downloaded(blob.stat(), linked_at)


def _fits_its_blobs_name(link: Path) -> bool:
    """A large file is named by its SHA-256, and a small one, such as an index, by its id in Git."""
    if len(name := link.readlink().name) == 64:
        return remembered_sha256(link) == name
    content = link.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest() == name


def local_dir_revision(folder: Path, names: list[str]) -> str | None:
    """For a download with `--local-dir`, if it still has the weight files of one commit and no others."""
    records = folder / _RECORDS
    recorded = [path.relative_to(records).with_suffix("").as_posix() for path in records.rglob("*.metadata")]
    if sorted(filter(decides_weights, recorded)) != names:
        return None
    commits = {_recorded_commit(folder, name) for name in names}
    if len(commits) != 1 or not (commit := commits.pop()):
        return None
    # A commit may hold several sets of weights, of which a download can pick any.
    return commit if all(map(_USUAL_FILE.fullmatch, names)) else f"{commit}-{short_digest(json.dumps(names))}"


def _recorded_commit(folder: Path, name: str) -> str | None:
    """A record has three lines: the commit, the ETag and the time at which it was written."""
    record = _RECORD.fullmatch((folder / _RECORDS / f"{name}.metadata").read_bytes())
    return record[1].decode() if record and _is_as_downloaded((folder / name).stat(), float(record[2])) else None


def _is_as_downloaded(stat: os.stat_result, recorded_at: float) -> bool:
    """The client renews its record for any file with an old modification time, so a file whose time was set is
    not trusted."""
    was_not_set = abs(stat.st_ctime - stat.st_mtime) < _ARRIVAL_SECONDS
    return has_real_change_time(stat) and stat.st_ctime <= recorded_at and was_not_set
