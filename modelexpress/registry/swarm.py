"""The calls of proto/swarm.proto."""

import time
from collections.abc import Callable

from modelexpress.registry.store import Store
from modelexpress.swarm.board import Member
from modelexpress.wire import swarm_pb2 as pb

_LONGEST_KEEP_SECONDS = 3600


class SwarmService:
    def __init__(self, store: Store, clock: Callable[[], float] = time.time) -> None:
        self._store = store
        self._clock = clock

    async def sweep(self) -> None:
        await self._store.forget_swarms(self._clock())

    async def Sync(self, request: pb.SyncRequest, context: object) -> pb.SyncResponse:
        now, response = self._clock(), pb.SyncResponse()
        async with self._store.board(f"{request.mx_source_id}/{request.rank}/{request.manifest_id}") as board:
            for worker_id in request.failed:
                board.report(worker_id, now)
            if request.state == pb.SyncRequest.GONE:
                board.remove(request.worker_id)
                return response
            board.expire(now)
            member = Member(
                worker_id=request.worker_id,
                endpoint=request.endpoint,
                complete=request.state == pb.SyncRequest.COMPLETE,
                place=dict(request.place),
                upstreams=frozenset(request.upstreams),
                expires=now + min(_LONGEST_KEEP_SECONDS, request.keep_seconds),
            )
            board.update(member)
            if not member.complete:
                avoid = set(request.avoid)
                response.complete = board.count_complete(avoid, now)
                for upstream in board.assign(member.worker_id, avoid, now):
                    response.upstreams.add(worker_id=upstream.worker_id, endpoint=upstream.endpoint)
        return response

    async def Claim(self, request: pb.ClaimRequest, context: object) -> pb.ClaimResponse:
        now, action = self._clock(), request.action
        async with self._store.claim(f"{request.mx_source_id}/{request.scope}") as claim:
            if action in (request.RELEASE, request.ABANDON):
                claim.release(request.owner, now, abandon=action == request.ABANDON)
                return pb.ClaimResponse()
            holder = claim.ask(request.owner, request.waiting_for, now, take=action == request.TAKE)
        return pb.ClaimResponse(holder=holder)
