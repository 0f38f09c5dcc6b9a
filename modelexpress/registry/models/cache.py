"""One model in the registry's folder, which is a Hub cache with a list of files for each commit."""

import contextlib
import fcntl
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from google.protobuf.message import DecodeError

from modelexpress.errors import FilesError
from modelexpress.identity.checkpoint.files import is_inside
from modelexpress.identity.checkpoint.hub import COMMIT
from modelexpress.wire import model_pb2 as pb

# What existing clients take for weights. They get every other file with the config.
_WEIGHTS = (".bin", ".safetensors", ".h5", ".msgpack", ".ckpt.index", ".iop", ".gas")
_LISTS = "modelexpress-v1"
_NAME = r"\w([\w.-]{0,94}\w)?"


def chosen(listing: pb.ModelFileList, ignore_weights: bool) -> list[pb.ModelFileInfo]:
    return [file for file in listing.files if not (ignore_weights and file.relative_path.endswith(_WEIGHTS))]


class CachedModel:
    def __init__(self, root: Path, name: str) -> None:
        if not re.fullmatch(f"({_NAME}/)?{_NAME}", name, re.ASCII) or "--" in name or ".." in name:
            raise FilesError(f"{name[:200]!r} is not the name of a Hub model, such as Qwen/Qwen3-30B-A3B")
        self.root, self.name, self.path = root, name, root / f"models--{name.replace('/', '--')}"

    @classmethod
    def all_in(cls, root: Path) -> Iterator["CachedModel"]:
        """Only those that we have downloaded."""
        for lists in sorted(root.glob(f"models--*/{_LISTS}")):
            yield cls(root, lists.parent.name.removeprefix("models--").replace("--", "/"))

    def file(self, commit: str, name: str) -> Path:
        return self.path / "snapshots" / commit / name

    def has(self, commit: str, file: pb.ModelFileInfo) -> bool:
        with contextlib.suppress(OSError):
            return self.file(commit, file.relative_path).stat().st_size == file.size
        return False

    def commits(self) -> list[str]:
        return sorted(path.name for path in self.path.glob(f"{_LISTS}/*") if re.fullmatch(COMMIT, path.name))

    def listing(self, revision: str) -> pb.ModelFileList | None:
        with contextlib.suppress(OSError, ValueError, DecodeError):
            is_commit = re.fullmatch(COMMIT, require_revision(revision))
            commit = revision if is_commit else (self.path / "refs" / revision).read_text().strip()
            if commit in self.commits():
                listing = pb.ModelFileList.FromString((self.path / _LISTS / commit).read_bytes())
                return listing if listing.commit == commit else None
        return None

    def save(self, listing: pb.ModelFileList) -> None:
        _replace(self.path / _LISTS / listing.commit, listing.SerializeToString())

    def point(self, revision: str, commit: str) -> None:
        if revision != commit:
            _replace(self.path / "refs" / revision, commit.encode())

    def lock(self) -> IO[str]:
        """Whoever downloads or deletes takes this. It ends with its process, and holds across a shared volume."""
        (path := self.root / ".locks" / self.path.name / "modelexpress.lock").parent.mkdir(parents=True, exist_ok=True)
        return path.open("a")

    def delete(self) -> None:
        if not self.commits():
            raise FilesError(f"the registry has not downloaded {self.name}")
        with self.lock() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FilesError(f"{self.name} is being downloaded. Clear it when that has ended") from None
            shutil.rmtree(self.path)


def require_revision(revision: str) -> str:
    if not is_inside(revision) or len(revision) > 255:
        raise FilesError(f"{revision[:200]!r} is not a branch, a tag or a commit")
    return revision


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f".{secrets.token_hex(8)}")).write_bytes(content)
    draft.replace(path)
