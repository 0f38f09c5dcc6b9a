"""The calls of proto/model.proto."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from modelexpress.errors import FilesError
from modelexpress.registry.models.cache import CachedModel, chosen, require_revision
from modelexpress.registry.models.jobs import Downloads
from modelexpress.wire import model_pb2 as pb

_USUAL_CHUNK, _LARGEST_CHUNK = 1 << 20, 3 << 20  # A gRPC client takes 4 MiB by default.
_CHUNKS_AT_ONCE = 4

_Request = pb.ModelDownloadRequest | pb.ModelFilesRequest | pb.DeleteModelRequest


class ModelService:
    def __init__(self, root: Path) -> None:
        self._root, self.downloads = root, Downloads(root)
        self._reading = asyncio.Semaphore(_CHUNKS_AT_ONCE)  # So that heartbeats get their turn.

    def _model(self, request: _Request) -> CachedModel:
        if request.provider != pb.HUGGING_FACE:
            raise FilesError(
                "only the Hub's models are downloaded. For an object store, set MX_MODEL_URI on the engine"
            )
        return CachedModel(self._root, request.model_name)

    async def EnsureModelDownloaded(
        self, request: pb.ModelDownloadRequest, context: object
    ) -> AsyncIterator[pb.ModelStatusUpdate]:
        try:
            name, revision = self._model(request).name, require_revision(request.revision or "main")
        except FilesError as error:
            yield pb.ModelStatusUpdate(model_name=request.model_name, status=pb.ERROR, message=str(error))
            return
        async for update in self.downloads.follow(name, revision, request.ignore_weights):
            update.model_name = name
            yield update

    async def ListModelFiles(self, request: pb.ModelFilesRequest, context: object) -> pb.ModelFileList:
        return await asyncio.to_thread(self._files, request)

    def _files(self, request: pb.ModelFilesRequest) -> pb.ModelFileList:
        model, revision = self._model(request), request.revision or "main"
        absent = FilesError(f"the registry does not have these files of {model.name} at {revision[:255]}. Download it")
        if not (listing := model.listing(revision)):
            raise absent
        files = chosen(listing, request.ignore_weights)
        if request.HasField("file_selector"):
            by_name = {file.relative_path: file for file in files}
            if not by_name.keys() >= set(request.file_selector.paths):
                raise absent
            files = [by_name[name] for name in dict.fromkeys(request.file_selector.paths)]
        if not all(model.has(listing.commit, file) for file in files):
            raise absent
        total = sum(file.size for file in files)
        return pb.ModelFileList(model_name=model.name, files=files, total_size=total, commit=listing.commit)

    async def StreamModelFiles(self, request: pb.ModelFilesRequest, context: object) -> AsyncIterator[pb.FileChunk]:
        listing, model = await self.ListModelFiles(request, context), self._model(request)
        step = min(request.chunk_size or _USUAL_CHUNK, _LARGEST_CHUNK)
        for number, file in enumerate(listing.files):
            for offset in range(0, file.size or 1, step):
                path, size = model.file(listing.commit, file.relative_path), min(step, file.size - offset)
                async with self._reading:
                    data = await asyncio.to_thread(_read, path, offset, size)
                is_last = offset + size == file.size
                yield pb.FileChunk(
                    relative_path=file.relative_path,
                    data=data,
                    offset=offset,
                    total_size=file.size,
                    is_last_chunk=is_last,
                    is_last_file=is_last and number == len(listing.files) - 1,
                    commit_hash=None if number or offset else listing.commit,
                )

    async def DeleteModel(self, request: pb.DeleteModelRequest, context: object) -> pb.DeleteModelResponse:
        try:
            await asyncio.to_thread(self._model(request).delete)
        except (FilesError, OSError) as error:
            return pb.DeleteModelResponse(message=str(error))
        return pb.DeleteModelResponse(success=True)

    async def ListModels(self, request: pb.ListModelsRequest, context: object) -> pb.ModelList:
        return await asyncio.to_thread(self._models)

    def _models(self) -> pb.ModelList:
        found = pb.ModelList()
        for model in CachedModel.all_in(self._root):
            for listing in filter(None, map(model.listing, model.commits())):
                found.entries.add(
                    model_name=model.name,
                    commit=listing.commit,
                    bytes=sum(file.size for file in listing.files if model.has(listing.commit, file)),
                    total_bytes=sum(file.size for file in listing.files),
                )
        return found


def _read(path: Path, offset: int, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            if len(data := file.read(size)) == size:
                return data
    except OSError as error:
        raise FilesError(f"the registry cannot read {path.name}: {error.strerror}. Download it again") from None
    raise FilesError(f"the registry's copy of {path.name} is cut short. Download it again")
