"""A Hub model's config, tokenizer and other small files, which a source shares beside its weights."""

import contextlib
import json
import logging
import os
import re
import threading
from pathlib import Path

from modelexpress import limits
from modelexpress.caches.archive import pack_files
from modelexpress.caches.fetch import shard_of
from modelexpress.caches.trust import require_guard
from modelexpress.errors import FilesError, ModelExpressError
from modelexpress.files.snapshot import Snapshot, is_hub_id
from modelexpress.identity.checkpoint import hub
from modelexpress.identity.checkpoint.files import decides_weights, list_files, safetensors_header
from modelexpress.identity.source import MODEL_CODE, SMALL_FILES, SourceIdentity
from modelexpress.registry import labels
from modelexpress.serve.worker import Worker
from modelexpress.text import plain
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

# vLLM reads the weight files' headers to configure some models, so a target without the files needs this instead.
HEADERS = "modelexpress.headers.json"
_DATA = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".vocab", ".bpe", ".spm", ".codes", ".yaml", ".yml")
_LARGEST_FILE = 256 << 20


def identity_for(repo: str, source_type: int) -> SourceIdentity:
    """A target may know only a branch, so the commit is in the record's labels."""
    return SourceIdentity(mx_source_type=source_type, model_name=repo)


def type_of(name: str, content: bytes | memoryview) -> int | None:
    """None for a file that never travels."""
    if decides_weights(name) or any(part.startswith(".") for part in name.split("/")):
        return None
    if name.endswith(".py") or (name.endswith(".json") and name != HEADERS and _names_foreign_code(bytes(content))):
        return MODEL_CODE
    return SMALL_FILES if name.endswith(_DATA) or re.fullmatch(r"tokenizer\.model\.v\w+", name) else None


def _names_foreign_code(content: bytes) -> bool:
    """With trust_remote_code, an `auto_map` entry such as `org/other--module.Class` runs another model's code."""
    names = []

    def note(mapping: dict[str, object]) -> dict[str, object]:
        names.append(json.dumps(mapping.get("auto_map")))
        return mapping

    with contextlib.suppress(ValueError, RecursionError):
        if b"auto_map" in content or b"\\u00" in content:
            json.loads(content, object_hook=note)
    return any("--" in name for name in names)


def share_in_background(worker: Worker, location: str, commit: str, weights_cache: str | None) -> None:
    """`location` is what the engine was given. It is passed over unless it is a Hub id or a snapshot of one."""
    if match := hub.SNAPSHOT.fullmatch(path := os.path.abspath(location)):
        repo, commit, cache = match["repo"].replace("--", "/"), match["commit"], str(Path(path).parents[2])
        weights_cache = cache
    elif is_hub_id(location) and re.fullmatch(hub.COMMIT, commit):
        repo, cache = location, None
    else:
        return

    def run() -> None:
        try:
            share(worker, repo, Snapshot(repo, commit, cache), hub.cached_snapshot(repo, commit, weights_cache))
        except (ModelExpressError, OSError, ValueError) as error:
            if not worker.is_leaving:
                log.warning("the small files of %s are not all shared: %s", repo, plain(str(error)))

    threading.Thread(target=run, name="mx-files", daemon=True).start()


def share(worker: Worker, repo: str, snapshot: Snapshot, weights: Path) -> None:
    contents = _read(snapshot.path) | _headers(weights)
    branches = {name: when for name, when in snapshot.branches().items() if " " not in name}
    notes = {
        labels.SLOTS: " ".join([snapshot.commit, *sorted(branches)])[: limits.STRING_LENGTH],
        labels.DATED: f"{branches.get('main', max(branches.values(), default=0)):.3f}",
    }
    types = {name: type_of(name, content) for name, content in contents.items()}
    for source_type in (SMALL_FILES, MODEL_CODE) if worker.settings.artifact_transfer else (SMALL_FILES,):
        identity = identity_for(repo, source_type)
        ours = {name: content for name, content in contents.items() if types[name] == source_type}
        if not ours or any(share.shard.identity == identity for share in worker.shares):
            continue  # A draft may be of the same checkpoint.
        if source_type == MODEL_CODE:
            require_guard(worker)
        shard = shard_of(identity, pack_files(ours), {**notes, labels.FILES: str(len(ours))})
        worker.offer(shard, peer_pb2.Summary(bytes=shard.weights.pieces.nbytes))


def _read(folder: Path) -> dict[str, bytes]:
    """A blob is named after its digest, so a file that was edited after its download shows."""
    contents = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and type_of(name, b"") and path.stat().st_size <= _LARGEST_FILE:
            if not (path.is_symlink() and hub.fits_its_etag(path, path.readlink().name)):
                raise FilesError(f"{path} is not as the Hub's client left it")
            contents[name] = path.read_bytes()
    return contents


def _headers(folder: Path) -> dict[str, bytes]:
    names = [name for name in list_files(folder) if name.endswith(".safetensors") and "/" not in name]
    if not names or hub.lacks_a_shard(names):
        return {}
    tensors = {key: form for name in names for key, form in json.loads(safetensors_header(folder / name)).items()}
    return {HEADERS: json.dumps(tensors, sort_keys=True, separators=(",", ":")).encode()}
