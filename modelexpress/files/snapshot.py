"""Writes one commit of a model into the Hub client's cache, in that client's own layout."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from modelexpress.errors import FilesError
from modelexpress.identity.checkpoint.files import is_inside
from modelexpress.identity.checkpoint.hub import COMMIT, cached_snapshot


def is_hub_id(model: str) -> bool:
    try:
        validate_repo_id(model)
    except ValueError:
        return False
    return not os.path.exists(model)


def cached_commit(repo: str, revision: str, cache: str | None = None) -> str:
    """Empty if the cache does not know the branch."""
    if re.fullmatch(COMMIT, revision):
        return revision
    ref = cached_snapshot(repo, "-", cache).parent.with_name("refs") / revision
    commit = ref.read_text(errors="replace").strip() if is_inside(revision) and ref.is_file() else ""
    return commit if re.fullmatch(COMMIT, commit) else ""


class Snapshot:
    def __init__(self, repo: str, commit: str, cache: str | None = None) -> None:
        if not re.fullmatch(COMMIT, commit):
            raise FilesError(f"{commit[:100]!r} is not a commit")
        self.commit, self.path = commit, cached_snapshot(repo, commit, cache)
        self._blobs, self._refs = self.path.parent.with_name("blobs"), self.path.parent.with_name("refs")

    def has(self, name: str, size: int | None = None) -> bool:
        return (path := self.path / name).is_file() and size in (None, path.stat().st_size)

    def add(self, name: str, chunks: Iterable[bytes | memoryview], size: int, etag: str = "") -> None:
        """The file appears whole or not at all. It is checked against the Hub's `etag`, if that is known."""
        if not is_inside(name):
            raise FilesError(f"the path {name[:200]!r} does not stay inside its model")
        # Writing a blob again would change its times, by which earlier snapshots are known to be untouched.
        blob = self._blobs / etag
        if not (etag.isalnum() and blob.is_file() and blob.stat().st_size == size):
            blob = self._write_blob(name, chunks, size, etag)
        (link := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := self._blobs / f"{secrets.token_hex(8)}.incomplete").symlink_to(os.path.relpath(blob, link.parent))
        draft.replace(link)

    def _write_blob(self, name: str, chunks: Iterable[bytes | memoryview], size: int, etag: str) -> Path:
        digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False) if len(etag) == 40 else hashlib.sha256()
        self._blobs.mkdir(parents=True, exist_ok=True)
        draft = self._blobs / f"{secrets.token_hex(8)}.incomplete"
        try:
            with draft.open("wb") as file:
                for chunk in chunks:
                    file.write(chunk)
                    digest.update(chunk)
            if draft.stat().st_size != size or etag not in ("", digest.hexdigest()):
                raise FilesError(f"{name} is not the file that the Hub lists")
            return draft.replace(self._blobs / digest.hexdigest())
        finally:
            draft.unlink(missing_ok=True)

    def branches(self) -> dict[str, float]:
        """Those that point here, each with the time at which this cache learned so."""
        refs = [ref for ref in self._refs.rglob("*") if ref.is_file()]
        ours = [ref for ref in refs if ref.read_text(errors="replace").strip() == self.commit]
        return {ref.relative_to(self._refs).as_posix(): ref.stat().st_mtime for ref in ours}

    def point(self, branch: str, when: float | None = None) -> None:
        if branch != self.commit and is_inside(branch) and branch not in self.branches():
            (ref := self._refs / branch).parent.mkdir(parents=True, exist_ok=True)
            (draft := self._refs.with_name(f"{secrets.token_hex(8)}.incomplete")).write_text(self.commit)
            os.utime(draft, None if when is None else (when, when))
            draft.replace(ref)
