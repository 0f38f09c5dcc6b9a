"""Has the registry download a model, and copies it into this host's Hub cache."""

import itertools
import time
from collections.abc import Callable

from modelexpress.errors import FilesError, OutageError
from modelexpress.files.snapshot import Snapshot
from modelexpress.registry.client.connection import Connection
from modelexpress.text import size_text
from modelexpress.wire import model_pb2 as pb

# Time for another replica of the registry to take over, or for the only one to restart.
_OUTAGE_SECONDS = 60
_RETRY_SECONDS = 0.5


class Download:
    def __init__(self, registry: Connection, request: pb.ModelDownloadRequest, say: Callable[[str], None]) -> None:
        self._registry, self._request, self._say = registry, request, say
        self._revision = request.revision or "main"
        self._heard_at = time.monotonic() - _OUTAGE_SECONDS  # A registry that never answers gets no patience.

    def run(self, cache: str | None, *, copies: bool) -> Snapshot:
        """After an outage it goes on with the same commit, and keeps the files that have arrived."""
        while True:
            try:
                snapshot = Snapshot(self._request.model_name, self._ensure(), cache)
                if copies:
                    self._copy(snapshot)
                return snapshot
            except OutageError as error:
                if time.monotonic() - self._heard_at >= _OUTAGE_SECONDS:
                    raise
                self._say(f"trying again: {error}")
                time.sleep(_RETRY_SECONDS)

    def _ensure(self) -> str:
        for update in self._registry.stream_models("EnsureModelDownloaded", self._request):
            self._heard_at = time.monotonic()
            if update.status == pb.ERROR:
                raise FilesError(update.message)
            if update.status == pb.DOWNLOADED:
                self._request.revision = update.resolved_revision
                return str(update.resolved_revision)
            self._say(update.message)
        raise OutageError("the registry ended the call before the download")

    def _copy(self, snapshot: Snapshot) -> None:
        """On a volume that the registry shares, every file is there already."""
        name, small_only = self._request.model_name, self._request.ignore_weights
        request = pb.ModelFilesRequest(model_name=name, revision=snapshot.commit, ignore_weights=small_only)
        files = self._registry.call_models("ListModelFiles", request).files
        lacking = [file for file in files if not snapshot.has(file.relative_path, file.size)]
        # An engine takes a snapshot that has a config to be whole, so that comes last.
        lacking.sort(key=lambda file: file.relative_path == "config.json")
        for done, file in zip(itertools.accumulate(file.size for file in lacking), lacking, strict=True):
            request.file_selector.paths[:] = [file.relative_path]
            chunks = (chunk.data for chunk in self._registry.stream_models("StreamModelFiles", request))
            try:
                snapshot.add(file.relative_path, chunks, file.size, file.etag)
            except FilesError as error:
                raise FilesError(f"{error}. Run `modelexpress clear {name}`, and download it again") from None
            finally:
                self._heard_at = time.monotonic()  # One file may take longer than an outage may.
            self._say(f"copying, {size_text(done)} of {size_text(sum(file.size for file in lacking))}")
        snapshot.point(self._revision)
