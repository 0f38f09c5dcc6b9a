"""The calls of proto/swarm.proto."""

import asyncio
from dataclasses import replace
from itertools import chain

from modelexpress import limits, p2p_pb2
from modelexpress.errors import LimitError
from modelexpress.registry import labels
from modelexpress.registry.server import metrics
from modelexpress.registry.stores.contract import Beat, Index, Store, record_key
from modelexpress.swarm.claim import Claim
from modelexpress.swarm.members import Member
from modelexpress.wire import swarm_pb2 as pb

_LONGEST_KEEP_SECONDS = 3600


class SwarmService:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.heartbeat_delay = 0.0

    async def Sync(self, request: pb.SyncRequest, context: object) -> pb.SyncResponse:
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
            progress=max(0, min(1, request.progress)),
        )
        if not member.complete:
            membership, avoid = await store.membership(swarm), set(request.avoid)
            membership.expire(now)
            membership.update(member)
            response.complete = membership.count_complete(avoid, now)
            for upstream in membership.assign(member.worker_id, avoid, now):
                response.upstreams.add(worker_id=upstream.worker_id, endpoint=upstream.endpoint)
                member = replace(member, upstreams=member.upstreams | {upstream.worker_id})
        if request.heartbeat:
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
        store, action, name = self._store, request.action, f"{request.mx_source_id}/{request.scope}"
        if action in (request.RELEASE, request.ABANDON):
            abandon = action == request.ABANDON
            await store.change_claim(name, lambda claim: claim.release(request.owner, store.now(), abandon=abandon))
            return pb.ClaimResponse()
        recovering = await store.is_recovering()

        def ask(claim: Claim) -> str:
            is_renewal = request.waiting_for == request.owner
            take = action == request.TAKE and (is_renewal or not recovering)
            return claim.ask(request.owner, request.waiting_for, store.now(), take=take)

        holder = await store.change_claim(name, ask)
        return pb.ClaimResponse(holder=holder, recovering=recovering and not holder)

    async def ListPulls(self, request: pb.ListPullsRequest, context: object) -> pb.ListPullsResponse:
        limits.check_strings(source_id := request.mx_source_id)
        refs = [entry.ref for entry in await self._store.newest(Index.source(source_id), limits.RECORDS)]
        swarms = {
            _swarm(source_id, ref.worker_rank, ref.topology.get(labels.MANIFEST, "")): ref.worker_rank for ref in refs
        }
        memberships = await asyncio.gather(*map(self._store.membership, swarms))
        response, now = pb.ListPullsResponse(), self._store.now()
        for rank, membership in zip(swarms.values(), memberships, strict=True):
            for m in membership.members.values():
                if not m.complete and m.expires > now:
                    response.pulls.add(worker_id=m.worker_id, rank=rank, progress=m.progress, upstreams=m.upstreams)
        return response


def _swarm(source_id: str, rank: int, manifest_id: str) -> str:
    return f"{source_id}/{rank}/{manifest_id}"


def _check(request: pb.SyncRequest) -> None:
    limits.check("the request's size in bytes", request.ByteSize(), limits.SWARM_REQUEST_BYTES)
    limits.check("the number of labels", len(request.place), limits.LABELS)
    limits.check("the number of upstreams", len(request.upstreams), limits.LABELS)
    names = request.mx_source_id, request.manifest_id, request.worker_id, request.endpoint
    limits.check_strings(*names, *request.upstreams, *request.failed, *chain(*request.place.items()))
