"""Downloads one model. It runs as a child of the registry, whose heartbeats must not wait for 600 GB to pass.

The arguments are the folder, the model, the revision, and `all` or `small`. Each line of output is a status as JSON.
"""

import contextlib
import fcntl
import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import huggingface_hub
from google.protobuf.json_format import MessageToJson
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile

from modelexpress.errors import FilesError
from modelexpress.identity.checkpoint.files import is_inside
from modelexpress.identity.checkpoint.hub import COMMIT
from modelexpress.registry.models.cache import CachedModel, chosen
from modelexpress.text import size_text
from modelexpress.threads import DaemonExecutor
from modelexpress.wire import model_pb2 as pb

_FILES_AT_ONCE = 8
_REPORT_SECONDS = 1
_HUB_SECONDS = 30


def download(model: CachedModel, revision: str, ignore_weights: bool) -> str:
    """Returns the commit."""
    listing = _listing(model, revision, ignore_weights)
    files = chosen(listing, ignore_weights)
    if not all(model.has(listing.commit, file) for file in files):
        job = DaemonExecutor().submit(_fetch, model, listing, files)
        while True:
            done, total = _progress(model, listing.commit, files), sum(file.size for file in files)
            _say(pb.ModelStatusUpdate(message=f"downloading, {size_text(min(done, total))} of {size_text(total)}"))
            if wait([job], _REPORT_SECONDS).done:
                break
        job.result()
    model.save(listing)
    model.point(revision, listing.commit)
    return listing.commit


def _listing(model: CachedModel, revision: str, ignore_weights: bool) -> pb.ModelFileList:
    """While the Hub cannot be reached, a branch stays where it last was."""
    known = model.listing(revision)
    if known and known.commit == revision:
        return known
    try:
        return _ask_the_hub(model, revision)
    except GatedRepoError:
        raise FilesError("it is gated. Give the registry an HF_TOKEN that has access to it") from None
    except RevisionNotFoundError:
        raise FilesError(f"the Hub has no revision {revision} of it") from None
    except RepositoryNotFoundError:
        raise FilesError("the Hub has no such model. If it is private, give the registry an HF_TOKEN") from None
    except Exception:
        if known and all(model.has(known.commit, file) for file in chosen(known, ignore_weights)):
            return known
        raise


def _ask_the_hub(model: CachedModel, revision: str) -> pb.ModelFileList:
    api = huggingface_hub.HfApi()
    commit = api.model_info(model.name, revision=revision, timeout=_HUB_SECONDS).sha or ""
    if not re.fullmatch(COMMIT, commit):
        raise FilesError("the Hub named no commit")
    if known := model.listing(commit):
        return known
    listing = pb.ModelFileList(model_name=model.name, commit=commit)
    for file in api.list_repo_tree(model.name, revision=commit, recursive=True):
        if isinstance(file, RepoFile) and is_inside(file.path):
            etag = file.lfs.sha256 if file.lfs else file.blob_id
            # The Hub masks the digests of a gated model.
            is_digest = re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag or "")
            listing.files.add(relative_path=file.path, size=file.size, etag=etag if is_digest else "")
    return listing


def _fetch(model: CachedModel, listing: pb.ModelFileList, files: list[pb.ModelFileInfo]) -> None:
    """The registry's other replicas wait at the lock, and one of them goes on if its owner dies."""

    def fetch(file: pb.ModelFileInfo) -> None:
        is_damaged = model.file(listing.commit, file.relative_path).exists()
        huggingface_hub.hf_hub_download(
            model.name, file.relative_path, revision=listing.commit, cache_dir=model.root, force_download=is_damaged
        )

    with model.lock() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        model.save(listing)
        _delete_leftovers(model)
        lacking = [file for file in files if not model.has(listing.commit, file)]
        needed = sum(file.size for file in files) - _progress(model, listing.commit, files)
        if needed > (free := shutil.disk_usage(model.root).free):
            raise FilesError(
                f"it needs {size_text(needed)} more, and {model.root} has {size_text(free)}. "
                "Clear a model, or give the registry a larger MX_CACHE_DIRECTORY"
            )
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(fetch, lacking))


def _delete_leftovers(model: CachedModel) -> None:
    """The Hub's client never finishes the files of a process that was killed. It locks those that it is writing."""
    for path in model.path.glob("blobs/*.*.incomplete"):
        blob_lock = model.root / ".locks" / model.path.name / f"{path.name.partition('.')[0]}.lock"
        with contextlib.suppress(OSError), blob_lock.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _progress(model: CachedModel, commit: str, files: list[pb.ModelFileInfo]) -> int:
    """Read from the disk, so that it also shows the work of another replica, and the blobs of earlier commits."""
    blobs = model.path / "blobs"
    nbytes = sum(file.size for file in files if model.has(commit, file) or (blobs / file.etag).is_file())
    for path in model.path.glob("blobs/*.incomplete"):
        with contextlib.suppress(OSError):
            nbytes += min(512 * (status := path.stat()).st_blocks, status.st_size)
    return nbytes


def _say(update: pb.ModelStatusUpdate) -> None:
    print(MessageToJson(update, indent=None), flush=True)


def _end_with_the_registry() -> None:
    os.read(0, 1)
    os._exit(1)


def main(root: str, name: str, revision: str, which: str) -> None:
    threading.Thread(target=_end_with_the_registry, daemon=True).start()
    try:
        commit = download(CachedModel(Path(root), name), revision, which == "small")
        _say(pb.ModelStatusUpdate(status=pb.DOWNLOADED, resolved_revision=commit))
    except Exception as error:  # noqa: BLE001  Each release of the Hub's client has its own errors.
        is_ours = isinstance(error, OSError) and str(error.filename).startswith(root)
        remedy = ". Give the registry a writable MX_CACHE_DIRECTORY" if is_ours else ""
        _say(pb.ModelStatusUpdate(status=pb.ERROR, message=f"cannot download {name}: {str(error)[:1000]}{remedy}"))
    os._exit(0)  # Threads that are still downloading are not waited for.


if __name__ == "__main__":
    main(*sys.argv[1:])
