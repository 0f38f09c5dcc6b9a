"""The four calls of proto/p2p.proto."""

import time
from collections.abc import Callable

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import IdentityError
from modelexpress.registry.convert import from_wire
from modelexpress.registry.store import Beat, Key, Record, Store

_KEEP_STALE_MS = 3_600_000


class P2pService:
    def __init__(self, store: Store, heartbeat_timeout: float, clock: Callable[[], float] = time.time) -> None:
        self._store = store
        self._timeout_ms = int(heartbeat_timeout * 1000)
        self._clock = clock

    def _now_ms(self) -> int:
        return int(self._clock() * 1000)

    def _status(self, record: Record) -> pb.SourceStatus.ValueType:
        """A worker that has gone quiet is stale, whatever it last said."""
        expired = self._now_ms() - record.beat.at_ms > self._timeout_ms
        return pb.SOURCE_STATUS_STALE if expired else record.beat.status

    async def sweep(self) -> None:
        await self._store.delete_older(self._now_ms() - self._timeout_ms - _KEEP_STALE_MS)

    async def PublishMetadata(self, request: pb.PublishMetadataRequest, context: object) -> pb.PublishMetadataResponse:
        if not request.worker_id or not request.HasField("worker"):
            return pb.PublishMetadataResponse(message="a worker_id and a worker are required")
        try:
            source_id = from_wire(request.identity).mx_source_id
        except IdentityError as error:
            return pb.PublishMetadataResponse(message=f"the identity is invalid: {error}")
        key = Key(source_id, request.worker_id, request.worker.worker_rank)
        await self._store.put(
            Record(key, request.identity, request.worker, Beat(request.worker.status, self._now_ms()))
        )
        return pb.PublishMetadataResponse(success=True, mx_source_id=source_id, worker_id=request.worker_id)

    async def UpdateStatus(self, request: pb.UpdateStatusRequest, context: object) -> pb.UpdateStatusResponse:
        if request.status not in pb.SourceStatus.values():
            return pb.UpdateStatusResponse(message=f"{request.status} is not a status")
        key = Key(request.mx_source_id, request.worker_id, request.worker_rank)
        load = request.source_load if request.HasField("source_load") else None
        if not await self._store.beat(key, Beat(request.status, self._now_ms(), load)):
            return pb.UpdateStatusResponse(message="there is no such record; publish it again")
        return pb.UpdateStatusResponse(success=True)

    async def GetMetadata(self, request: pb.GetMetadataRequest, context: object) -> pb.GetMetadataResponse:
        records = [r for r in await self._store.records(request.mx_source_id) if r.key.worker_id == request.worker_id]
        if not records:
            return pb.GetMetadataResponse(found=False)
        record = max(records, key=lambda record: record.beat.at_ms)
        response = pb.GetMetadataResponse(
            found=True,
            worker=record.worker,
            identity=record.identity,
            mx_source_id=request.mx_source_id,
            worker_id=request.worker_id,
        )
        worker = response.worker
        worker.status, worker.updated_at = self._status(record), record.beat.at_ms
        if worker.HasField("tensor_source") and worker.tensor_source.tensors:
            del worker.tensors[:]
            worker.tensors.extend(worker.tensor_source.tensors)
        elif worker.tensors and not worker.HasField("artifact_source"):
            worker.tensor_source.tensors.extend(worker.tensors)
        return response

    async def ListSources(self, request: pb.ListSourcesRequest, context: object) -> pb.ListSourcesResponse:
        try:
            source_id = from_wire(request.identity).mx_source_id if request.identity.model_name else None
        except IdentityError:  # Nothing can have been published under it.
            return pb.ListSourcesResponse()
        records = [record for record in await self._store.records(source_id) if self._passes(record, request)]
        records.sort(key=lambda record: record.beat.at_ms, reverse=True)
        return pb.ListSourcesResponse(instances=map(_reference, records[: request.limit or None]))

    def _passes(self, record: Record, request: pb.ListSourcesRequest) -> bool:
        step = _training_step(record)
        checks = {
            "status_filter": self._status(record) == request.status_filter,
            "model_name_filter": record.identity.model_name == request.model_name_filter,
            "worker_rank_filter": record.key.rank == request.worker_rank_filter,
            "min_training_step": step is not None and step >= request.min_training_step,
            "min_updated_at": record.beat.at_ms >= request.min_updated_at,
        }
        return all(checks.get(field.name, True) for field, _ in request.ListFields())


def _training_step(record: Record) -> int | None:
    text = record.identity.extra_parameters.get("training_step", "")
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < 2**64 else None


def _reference(record: Record) -> pb.SourceInstanceRef:
    return pb.SourceInstanceRef(
        mx_source_id=record.key.source_id,
        worker_id=record.key.worker_id,
        model_name=record.identity.model_name,
        worker_rank=record.key.rank,
        accelerator=record.worker.accelerator,
        updated_at=record.beat.at_ms,
        training_step=_training_step(record),
        layout_signature=record.identity.extra_parameters.get("layout_signature"),
        topology=record.worker.topology,
        source_load=record.beat.load,
    )
