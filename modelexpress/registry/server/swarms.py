"""The calls of proto/swarm.proto."""

import asyncio
import contextlib
import math
import time
from dataclasses import replace
from itertools import chain
from typing import Any

from modelexpress import limits, p2p_pb2
from modelexpress.errors import LimitError, StoreError
from modelexpress.registry import labels
from modelexpress.registry.server import metrics
from modelexpress.registry.stores.contract import Beat, Index, Store, record_key
from modelexpress.swarm.members import Member
from modelexpress.swarm.recovery import Recovery
from modelexpress.swarm.timing import HEARTBEAT_PATIENCE
from modelexpress.wire import swarm_pb2 as pb

_LONGEST_KEEP_SECONDS = 3600
# A live source whose connection broke has this long to publish again.
_RETURN_SECONDS = 1
_RECORDS_AT_ONCE = 200
# A heartbeat that has queued for this long shows that the registry is behind, and it counts as such for a while.
_LATE_SECONDS, _BEHIND_SECONDS = 2, 600


class SwarmService:
    def __init__(self, store: Store, recovery: Recovery) -> None:
        self._store, self._recovery = store, recovery
        self.heartbeat_delay, self.report_delay = 0.0, 1.0
        self.stopping = asyncio.Event()
        self._departures: set[asyncio.Task[None]] = set()
        self._behind_until = -math.inf

    @property
    def is_behind(self) -> bool:
        return time.monotonic() < self._behind_until

    async def Sync(self, request: pb.SyncRequest, context: Any) -> pb.SyncResponse:
        _check(request)
        store, response = self._store, pb.SyncResponse()
        swarm = _swarm(request.mx_source_id, request.rank, request.manifest_id)
        for worker_id in request.failed[: limits.LABELS]:
            metrics.REPORTS.inc()
            await store.report(swarm, worker_id)
        if request.state == request.GONE:
            await store.leave(swarm, request.worker_id)
            return response
        now, keep = store.now(), max(0, min(_LONGEST_KEEP_SECONDS, request.keep_seconds))
        if request.state == request.COMPLETE:
            response.heartbeat_delay, keep = self.heartbeat_delay, max(keep, 3 * self.heartbeat_delay)
        member = Member(
            worker_id=request.worker_id,
            endpoint=request.endpoint,
            complete=request.state == request.COMPLETE,
            place=dict(request.place),
            upstreams=frozenset(request.upstreams),
            expires=now + keep,
        )
        if not member.complete:
            membership, avoid = await store.membership(swarm), set(request.avoid)
            membership.expire(now)
            membership.update(member)
            response.complete = membership.count_complete(avoid, now)
            for upstream in membership.assign(member.worker_id, avoid, now, is_slow=request.is_slow):
                response.upstreams.add(worker_id=upstream.worker_id, endpoint=upstream.endpoint)
                member = replace(member, upstreams=member.upstreams | {upstream.worker_id})
        if request.heartbeat:
            # gRPC's queue is hidden from us, but it has used up part of the call's deadline.
            if (left := context.time_remaining()) is not None and left < HEARTBEAT_PATIENCE - _LATE_SECONDS:
                self._behind_until = time.monotonic() + _BEHIND_SECONDS
            key = record_key(request.mx_source_id, request.rank, request.worker_id)
            beat = store.beat(key, Beat(p2p_pb2.SOURCE_STATUS_READY, int(now * 1000)))
            # Together, so that they share a round trip to the store.
            response.listed, joined = await asyncio.gather(beat, store.join(swarm, member))
        else:
            joined = await store.join(swarm, member)
        if not joined:
            raise LimitError(f"the registry is full: the limit is {limits.RECORDS:,} workers")
        return response

    async def Claim(self, request: pb.ClaimRequest, context: object) -> pb.ClaimResponse:
        limits.check_strings(request.mx_source_id, request.scope, request.owner, request.waiting_for)
        store, name = self._store, f"{request.mx_source_id}/{request.scope}"
        recovering = await store.is_recovering() or self._recovery.is_under_way(is_large=request.is_large)
        return await store.change_claim(name, lambda claim: claim.answer(request, store.now(), recovering=recovering))

    async def Attend(self, request: pb.AttendRequest, context: object) -> pb.AttendResponse:
        limits.check_strings(request.record.mx_source_id, request.record.worker_id, request.call_id)
        try:
            await self.stopping.wait()
        except asyncio.CancelledError:
            self._departures.add(task := asyncio.create_task(self.unlist_unless_it_returns(request)))
            task.add_done_callback(self._departures.discard)
            raise
        return pb.AttendResponse()

    async def close(self) -> None:
        for task in self._departures:
            task.cancel()
        await asyncio.gather(*self._departures, return_exceptions=True)

    async def unlist_unless_it_returns(self, request: pb.AttendRequest) -> None:
        """If the store is down now, the record expires later for lack of heartbeats."""
        await asyncio.sleep(_RETURN_SECONDS)
        while self._recovery.is_under_way():
            await asyncio.sleep(_RETURN_SECONDS)
        store, name = self._store, request.record
        with contextlib.suppress(StoreError):
            for entry in await store.newest(Index.worker(name.mx_source_id, name.worker_id), 1):
                if entry.ref.topology.get(labels.CALL_ID) == request.call_id:
                    manifest_id = entry.ref.topology.get(labels.MANIFEST, "")
                    await store.beat(entry.key, Beat(p2p_pb2.SOURCE_STATUS_STALE, int(store.now() * 1000)))
                    await store.leave(_swarm(name.mx_source_id, name.rank, manifest_id), name.worker_id)

    async def ReportLoad(self, request: pb.LoadStatus, context: object) -> pb.ReportLoadResponse:
        limits.check("the status's size in bytes", request.ByteSize(), limits.LOAD_STATUS_BYTES)
        keep = 0 if request.state == request.ENDED else 3 * self.report_delay + 2
        await self._store.put_load(request.name, request.SerializeToString(), self._store.now() + keep)
        return pb.ReportLoadResponse(delay=self.report_delay)

    async def Overview(self, request: pb.OverviewRequest, context: object) -> pb.OverviewResponse:
        limits.check("the number of records", len(request.records), limits.RECORDS)
        keys = [record_key(name.mx_source_id, name.rank, name.worker_id) for name in request.records]
        limits.check_strings(*(name.worker_id + name.mx_source_id for name in request.records))
        response = pb.OverviewResponse(loads=map(pb.LoadStatus.FromString, await self._store.loads()))
        for at in range(0, len(keys), _RECORDS_AT_ONCE):
            for stored in await asyncio.gather(*map(self._store.record, keys[at : at + _RECORDS_AT_ONCE])):
                record = p2p_pb2.PublishMetadataRequest.FromString(stored or b"")
                response.identities.append(record.identity.SerializeToString())
        return response


def _swarm(source_id: str, rank: int, manifest_id: str) -> str:
    return f"{source_id}/{rank}/{manifest_id}"


def _check(request: pb.SyncRequest) -> None:
    limits.check("the request's size in bytes", request.ByteSize(), limits.SWARM_REQUEST_BYTES)
    limits.check("the number of labels", len(request.place), limits.LABELS)
    limits.check("the number of upstreams", len(request.upstreams), limits.LABELS)
    names = request.mx_source_id, request.manifest_id, request.worker_id, request.endpoint
    limits.check_strings(*names, *request.upstreams, *request.failed, *chain(*request.place.items()))
