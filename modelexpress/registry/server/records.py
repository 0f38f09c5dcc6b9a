"""The four calls of proto/p2p.proto."""

import asyncio
from itertools import chain

from modelexpress import limits
from modelexpress import p2p_pb2 as pb
from modelexpress.errors import IdentityError, LimitError
from modelexpress.registry.convert import from_wire
from modelexpress.registry.stores.contract import Beat, Entry, Index, Store, record_key
from modelexpress.swarm.recovery import Recovery

_KEEP_STALE_MS = 3_600_000
_FULL = (
    f"the registry is full: the limit is {limits.RECORDS:,} live records. Give a part of the fleet another registry."
)


class P2pService:
    def __init__(self, store: Store, heartbeat_timeout: float, recovery: Recovery) -> None:
        self._store, self._recovery = store, recovery
        self._timeout_ms = int(heartbeat_timeout * 1000)

    def _now_ms(self) -> int:
        return int(self._store.now() * 1000)

    def _status(self, entry: Entry) -> pb.SourceStatus.ValueType:
        """A worker that has gone quiet is stale, whatever it last said, unless it was we who could not hear it."""
        expired = self._now_ms() - entry.beat.at_ms > self._timeout_ms
        return pb.SOURCE_STATUS_STALE if expired and not self._recovery.is_under_way() else entry.beat.status

    async def sweep(self, *, keep_stale: bool = True) -> None:
        await self._store.delete_older(self._now_ms() - self._timeout_ms - (_KEEP_STALE_MS if keep_stale else 0))

    async def PublishMetadata(self, request: pb.PublishMetadataRequest, context: object) -> pb.PublishMetadataResponse:
        if not request.worker_id or not request.HasField("worker"):
            return pb.PublishMetadataResponse(message="a worker_id and a worker are required")
        try:
            entry = Entry(_reference(request), Beat(request.worker.status, self._now_ms()))
        except IdentityError as error:
            return pb.PublishMetadataResponse(message=f"the identity is invalid: {error}")
        except LimitError as error:
            return pb.PublishMetadataResponse(message=str(error))
        record = request.SerializeToString()
        if not await self._store.put(entry, record):
            await self.sweep(keep_stale=False)
            if not await self._store.put(entry, record):
                return pb.PublishMetadataResponse(message=_FULL)
        return pb.PublishMetadataResponse(
            success=True, mx_source_id=entry.ref.mx_source_id, worker_id=request.worker_id
        )

    async def UpdateStatus(self, request: pb.UpdateStatusRequest, context: object) -> pb.UpdateStatusResponse:
        if request.status not in pb.SourceStatus.values():
            return pb.UpdateStatusResponse(message=f"{request.status} is not a status")
        key = record_key(request.mx_source_id, request.worker_rank, request.worker_id)
        load = request.source_load if request.HasField("source_load") else None
        if _is_too_long(key) or not await self._store.beat(key, Beat(request.status, self._now_ms(), load)):
            return pb.UpdateStatusResponse(message="there is no such record; publish it again")
        return pb.UpdateStatusResponse(success=True)

    async def GetMetadata(self, request: pb.GetMetadataRequest, context: object) -> pb.GetMetadataResponse:
        index = Index.worker(request.mx_source_id, request.worker_id)
        entries = [] if _is_too_long(index) else await self._store.newest(index, 1)
        if not entries or (stored := await self._store.record(entries[0].key)) is None:
            return pb.GetMetadataResponse(found=False)
        record = pb.PublishMetadataRequest.FromString(stored)
        response = pb.GetMetadataResponse(
            found=True,
            worker=record.worker,
            identity=record.identity,
            mx_source_id=request.mx_source_id,
            worker_id=request.worker_id,
        )
        worker = response.worker
        worker.status, worker.updated_at = self._status(entries[0]), entries[0].beat.at_ms
        if worker.HasField("tensor_source") and worker.tensor_source.tensors:
            del worker.tensors[:]
            worker.tensors.extend(worker.tensor_source.tensors)
        elif worker.tensors and not worker.HasField("artifact_source"):
            worker.tensor_source.tensors.extend(worker.tensors)
        return response

    async def ListSources(self, request: pb.ListSourcesRequest, context: object) -> pb.ListSourcesResponse:
        response = pb.ListSourcesResponse()
        try:
            index = _narrowest_index(request)
        except (IdentityError, LimitError):  # Nothing can have been published under it.
            return response
        count = wanted = min(request.limit or limits.RECORDS, limits.RECORDS)
        while True:
            entries = await self._store.newest(index, count)
            passed = self._filter(entries, request)
            if len(passed) >= wanted or len(entries) < count:
                break
            count *= 8
        for number, (ref, beat) in enumerate(passed[:wanted], 1):
            if number % 500 == 0:
                await asyncio.sleep(0)  # A long listing must not hold up heartbeats.
            listed = response.instances.add(updated_at=beat.at_ms, source_load=beat.load)
            listed.MergeFrom(ref)
        return response

    def _filter(self, entries: list[Entry], request: pb.ListSourcesRequest) -> list[Entry]:
        if request.HasField("status_filter"):
            entries = [e for e in entries if self._status(e) == request.status_filter]
        if request.HasField("model_name_filter"):
            entries = [e for e in entries if e.ref.model_name == request.model_name_filter]
        if request.HasField("worker_rank_filter"):
            entries = [e for e in entries if e.ref.worker_rank == request.worker_rank_filter]
        if request.HasField("min_training_step"):
            least = request.min_training_step
            entries = [e for e in entries if e.ref.HasField("training_step") and e.ref.training_step >= least]
        return [e for e in entries if e.beat.at_ms >= request.min_updated_at]


def _is_too_long(key: str) -> bool:
    """Such a key cannot be in the store, and is not sent there."""
    return len(key) > 2 * limits.STRING_LENGTH


def _source_id(identity: pb.SourceIdentity) -> str:
    limits.check("the identity's size in bytes", identity.ByteSize(), limits.IDENTITY_BYTES)
    return from_wire(identity).mx_source_id


def _narrowest_index(request: pb.ListSourcesRequest) -> str:
    if not request.identity.model_name:
        limits.check_strings(request.model_name_filter)
        return Index.model(request.model_name_filter) if request.HasField("model_name_filter") else Index.ALL
    source_id = _source_id(request.identity)
    if request.HasField("worker_rank_filter"):
        return Index.shard(source_id, request.worker_rank_filter)
    return Index.source(source_id)


def _reference(request: pb.PublishMetadataRequest) -> pb.SourceInstanceRef:
    worker, extras = request.worker, request.identity.extra_parameters
    source_id, step = _source_id(request.identity), extras.get("training_step", "")
    limits.check("the number of labels", len(worker.topology), limits.LABELS)
    names = request.identity.model_name, extras.get("layout_signature", "")
    texts = [value for part in (request, worker) for _, value in part.ListFields() if isinstance(value, str)]
    limits.check_strings(*names, *texts, *chain(*worker.topology.items()))
    return pb.SourceInstanceRef(
        mx_source_id=source_id,
        worker_id=request.worker_id,
        model_name=request.identity.model_name,
        worker_rank=worker.worker_rank,
        accelerator=worker.accelerator,
        training_step=int(step)
        if step.isascii() and step.isdigit() and len(step) <= 20 and int(step) < 2**64
        else None,
        layout_signature=extras.get("layout_signature"),
        topology=worker.topology,
    )
