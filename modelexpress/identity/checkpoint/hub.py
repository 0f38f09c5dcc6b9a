"""Reads the records that the Hub's client keeps of its downloads, and decides whether they still hold.

A record names a commit only while the files are as the client left them. Their change times usually show that. Where
the times leave doubt, a small checkpoint is checked against its ETags, which are digests of its content.
"""

import glob
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelexpress.identity.checkpoint.files import decides_weights, holds_weights
from modelexpress.identity.checkpoint.hashes import HASHING_THREADS, remembered_sha256
from modelexpress.identity.checkpoint.inodes import has_real_change_time
from modelexpress.identity.source import short_digest

COMMIT = "[0-9a-f]{40}"
SNAPSHOT = re.compile(rf".*/models--(?P<repo>[^/]+)/snapshots/(?P<commit>{COMMIT})")
_RECORDS = Path(".cache", "huggingface", "download")
_RECORD = re.compile(rf"(?P<commit>{COMMIT})\s+(?P<etag>\S+)\s+(?P<time>[0-9]+\.?[0-9]*)\s*")
_USUAL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\..*)")
# The client writes a file, moves it into place and records it without a pause, so these times lie close together.
_MOVED_WITHIN_SECONDS, _RECORDED_WITHIN_SECONDS = 10, 2
# This much is hashed in seconds. To hash more would cost each host as much as the storage load that it might save.
_WORTH_HASHING = 4 << 30


def cached_snapshot(repo: str, commit: str, cache: str | None) -> Path:
    """Where an engine finds a Hub model's files, whether or not they are there yet."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(cache or HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots", commit)


def is_untouched_snapshot(snapshot: Path, names: list[str]) -> bool:
    links = [snapshot / name for name in names]
    if not all(link.is_symlink() and _blob_of(link).parent == snapshot.parent.parent / "blobs" for link in links):
        return False
    # The client moves a file after writing it. Without a trace of that, this may be a quick copy of an edited cache.
    were_moved = any(link.stat().st_ctime_ns > link.stat().st_mtime_ns for link in links)
    if were_moved and all(_was_linked_on_arrival(snapshot, name) for name in names):
        return True
    return _fit_their_etags({link: _blob_of(link).name for link in links})


def snapshot_revision(snapshot: Path, names: list[str]) -> str | None:
    """For a snapshot that is given as a path, to which the engine will add nothing."""
    if not (match := SNAPSHOT.fullmatch(str(snapshot))) or lacks_a_shard(names):
        return None
    if not is_untouched_snapshot(snapshot, names):
        return None
    # One that has no weight files must match those that have the usual ones.
    is_usual = any(map(_USUAL_FILE.fullmatch, names)) or not any(map(holds_weights, names))
    return match["commit"] if is_usual else _with_names(match["commit"], names)


def local_dir_revision(folder: Path, names: list[str]) -> str | None:
    """For a download with `--local-dir`, if it still has the weight files of one commit and no others."""
    home = folder / _RECORDS
    paths = {path.relative_to(home).with_suffix("").as_posix(): path for path in home.rglob("*.metadata")}
    if sorted(filter(decides_weights, paths)) != names or lacks_a_shard(names):
        return None
    records = {name: found for name in names if (found := _RECORD.fullmatch(paths[name].read_text(errors="replace")))}
    commits = {record["commit"] for record in records.values()}
    if len(records) != len(names) or len(commits) != 1:
        return None
    in_doubt = [name for name in names if not _was_recorded_on_arrival(folder / name, paths[name], records[name])]
    if not _fit_their_etags({folder / name: records[name]["etag"] for name in in_doubt}):
        return None
    return commits.pop() if all(map(_USUAL_FILE.fullmatch, names)) else _with_names(commits.pop(), names)


def _with_names(commit: str, names: list[str]) -> str:
    """A commit may hold several sets of weights, of which a download can pick any."""
    return f"{commit}-{short_digest(json.dumps(names))}"


def lacks_a_shard(names: list[str]) -> bool:
    shards = Counter(match.groups() for name in names if (match := _SHARD.fullmatch(name)))
    return any(count < int(total) for (_, total, _), count in shards.items())


def _blob_of(link: Path) -> Path:
    return Path(os.path.normpath(link.parent / link.readlink()))


def _was_linked_on_arrival(snapshot: Path, name: str) -> bool:
    link = snapshot / name
    # An archive, an image and a copy that keeps times all set a folder's time, which the client never does.
    if link.parent.stat().st_ctime_ns != link.parent.stat().st_mtime_ns:
        return False
    # A later commit links a blob again without checking it, so the first link dates the download.
    links = [other for other in snapshot.parent.glob(f"*/{glob.escape(name)}") if other.is_symlink()]
    linked_at = min(other.lstat().st_ctime for other in links if other.readlink() == link.readlink())
    is_prompt = linked_at - _blob_of(link).lstat().st_ctime < _RECORDED_WITHIN_SECONDS
    return is_prompt and _is_unchanged_since(link.stat(), linked_at)


def _was_recorded_on_arrival(file: Path, record_file: Path, record: re.Match[str]) -> bool:
    """A record that the client has renewed, or that was copied here, says nothing of the file that now has its name."""
    recorded_at, stat = float(record["time"]), file.stat()
    is_prompt = max(recorded_at, record_file.stat().st_ctime) - stat.st_ctime < _RECORDED_WITHIN_SECONDS
    return is_prompt and not file.is_symlink() and _is_unchanged_since(stat, recorded_at)


def _is_unchanged_since(stat: os.stat_result, recorded_at: float) -> bool:
    was_just_written = abs(stat.st_ctime - stat.st_mtime) < _MOVED_WITHIN_SECONDS
    return has_real_change_time(stat) and was_just_written and stat.st_ctime <= recorded_at


def _fit_their_etags(etags: Mapping[Path, str]) -> bool:
    if sum(file.stat().st_size for file in etags) > _WORTH_HASHING:
        return False
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return all(pool.map(fits_its_etag, etags, etags.values()))


def fits_its_etag(file: Path, etag: str) -> bool:
    """A large file's ETag is its SHA-256. That of a small one, such as an index, is its id in Git."""
    if len(etag) != 40:
        return remembered_sha256(file) == etag
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest() == etag
