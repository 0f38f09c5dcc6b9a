"""A seal records a checkpoint's full content digests, so that copies of it share one revision."""

import contextlib
import hashlib
import json
import os
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint.files import holds_weights, list_files
from modelexpress.identity.checkpoint.hashes import HASHING_THREADS, remembered_sha256, sha256
from modelexpress.identity.checkpoint.inodes import inode_state

SEAL_NAME = "modelexpress.seal.json"
SEAL_VERSION = 1


class SealedFile(BaseModel):
    size: int
    mtime_ns: int
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    # The state of the file's inode. It spares the hosts of a shared volume from hashing the file that was sealed.
    stamp: str | None = None


class Seal(BaseModel):
    version: int
    revision: str
    files: dict[str, SealedFile]


def write_seal(folder: Path, progress: Callable[[int], None] = lambda nbytes: None) -> Seal:
    if not folder.is_dir():
        raise IdentityError(f"{folder} is not a folder. Give the folder that holds the checkpoint.")
    names = list_files(folder)
    if not any(map(holds_weights, names)):
        raise IdentityError(f"{folder} holds no weight files. Seal the folder that has the full checkpoint.")
    draft = folder / f".{SEAL_NAME}.{os.getpid()}"
    try:
        draft.touch()  # Fail on a read-only folder now, not after reading all of it.
        with ThreadPoolExecutor(HASHING_THREADS) as pool:
            files = dict(zip(names, pool.map(lambda name: _measure(folder / name, progress), names), strict=True))
        seal = Seal(version=SEAL_VERSION, revision=_revision(files), files=files)
        draft.write_text(seal.model_dump_json(indent=2) + "\n", encoding="utf-8")
        draft.replace(folder / SEAL_NAME)
    except OSError as error:
        raise IdentityError(f"cannot seal {folder}: {error}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return seal


def check_seal(folder: Path, names: list[str]) -> str:
    """Returns the sealed revision if `names`, the folder's files, are the sealed ones or hold no weights."""
    seal = _read(folder)
    if any(map(holds_weights, names)):
        for name in sorted(seal.files.keys() ^ set(names)):
            raise _refusal(folder, f"{name} is {'missing' if name in seal.files else 'not in it'}")
        with ThreadPoolExecutor(HASHING_THREADS) as pool:
            unchanged = list(pool.map(lambda name: _unchanged(folder / name, seal.files[name]), names))
        for name, fits in zip(names, unchanged, strict=True):
            if not fits:
                raise _refusal(folder, f"{name} has changed since it was sealed")
    return seal.revision


def _read(folder: Path) -> Seal:
    try:
        content = json.loads((folder / SEAL_NAME).read_bytes())
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > SEAL_VERSION:
            raise _refusal(folder, f"its format, version {version}, needs a newer modelexpress")
        seal = Seal.model_validate(content)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = ".".join(map(str, error["loc"])) or "top level"
        raise _refusal(folder, f"it is damaged ({where}: {error['msg']})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _refusal(folder, f"it is damaged (not JSON: {error})") from None
    if seal.version != SEAL_VERSION or seal.revision != _revision(seal.files):
        raise _refusal(folder, "it is damaged (its version or revision does not fit its file list)")
    return seal


def _refusal(folder: Path, cause: str) -> IdentityError:
    return IdentityError(
        f"the seal {folder / SEAL_NAME} is refused: {cause}. "
        f"If the checkpoint is as you want it, run: {seal_command(folder)}"
    )


def seal_command(folder: Path) -> str:
    return shlex.join(["modelexpress", "seal", str(folder)])


def _revision(files: dict[str, SealedFile]) -> str:
    listing = json.dumps([[name, file.size, file.sha256] for name, file in sorted(files.items())])
    return "seal-" + hashlib.sha256(listing.encode()).hexdigest()[:32]


def _measure(path: Path, progress: Callable[[int], None]) -> SealedFile:
    state, stat = inode_state(path), path.stat()
    return SealedFile(size=stat.st_size, mtime_ns=stat.st_mtime_ns, sha256=sha256(path, progress), stamp=state)


def _unchanged(path: Path, sealed: SealedFile) -> bool:
    if path.stat().st_size != sealed.size:
        return False
    is_the_very_file = sealed.stamp is not None and sealed.stamp == inode_state(path)
    return is_the_very_file or remembered_sha256(path) == sealed.sha256
