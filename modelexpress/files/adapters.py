"""Shares the LoRA adapters that a server has loaded, and pulls those that it is asked for and lacks."""

import dataclasses
import json
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from modelexpress import p2p_pb2
from modelexpress.caches.archive import pack_files, unpack_files
from modelexpress.caches.fetch import Refs, fetch, shard_of
from modelexpress.errors import FilesError
from modelexpress.identity.source import SourceIdentity, exact
from modelexpress.registry import labels
from modelexpress.serve.share import Share
from modelexpress.serve.worker import Worker
from modelexpress.wire import peer_pb2

# An adapter in a pickle could run code, so it does not travel.
_FILES = ("adapter_config.json", "adapter_model.safetensors")
_OPTIONS = "modelexpress.options.json"


class Pulled(NamedTuple):
    folder: str
    options: dict[str, bool]  # What the engine was told about the adapter, beside its files.
    source: str


class Adapters:
    """A name means one adapter among all the servers of one revision of the base model."""

    def __init__(self, worker: Worker, base: SourceIdentity) -> None:
        self._worker, self._base = worker, base
        self._shares: dict[str, Share] = {}
        self._folders: dict[str, tempfile.TemporaryDirectory[str]] = {}
        self._lock = threading.Lock()

    def _identity(self, name: str) -> SourceIdentity:
        extras = {**self._base.extra_parameters, "adapter": exact(name)}
        return dataclasses.replace(self._base, mx_source_type=p2p_pb2.MX_SOURCE_TYPE_LORA, extra_parameters=extras)

    def share(self, name: str, folder: Path, options: dict[str, bool]) -> None:
        """Takes the place of an earlier adapter of that name, even if this one cannot be shared."""
        with self._lock:
            self._withdraw(name)
            if not all((folder / file).is_file() for file in _FILES):
                raise FilesError(f"only an adapter with {' and '.join(_FILES)} is shared")
            archive = pack_files({file: folder / file for file in _FILES} | {_OPTIONS: json.dumps(options).encode()})
            shard = shard_of(self._identity(name), archive, {labels.SLOTS: "any"})
            self._shares[name] = self._worker.offer(shard, peer_pb2.Summary(bytes=len(archive.buffer)))

    def forget(self, name: str) -> None:
        with self._lock:
            self._withdraw(name)
            if folder := self._folders.pop(name, None):
                folder.cleanup()

    def _withdraw(self, name: str) -> None:
        if share := self._shares.pop(name, None):
            self._worker.drop(share)

    def pull(self, name: str) -> Pulled | None:
        if not (fetched := fetch(self._identity(name), self._worker, _undisputed)):
            return None
        files = unpack_files(fetched.archive or memoryview(b""))
        if files.keys() != {*_FILES, _OPTIONS}:
            raise FilesError(f"source {fetched.ref.worker_id} sent other files than an adapter's")
        folder = self._folders[name] = tempfile.TemporaryDirectory(prefix="modelexpress-adapter-")
        for file in _FILES:
            Path(folder.name, file).write_bytes(files[file])
        return Pulled(folder.name, json.loads(bytes(files[_OPTIONS])), fetched.ref.worker_id)


def _undisputed(refs: Refs) -> Refs:
    """A holder may still have an adapter that the servers have replaced, so the servers decide."""
    deciding = [ref for ref in refs if labels.HOLDER not in ref.topology] or refs
    if len(manifests := {ref.topology.get(labels.MANIFEST) for ref in deciding}) > 1:
        raise FilesError(
            f"its sources have {len(manifests)} different adapters of that name. "
            "Load the same one on all of them, or give each version a name of its own"
        )
    return [ref for ref in refs if ref.topology.get(labels.MANIFEST) in manifests]
