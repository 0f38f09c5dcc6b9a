"""One registry process while a very large fleet starts at once, and while it lists very many ids."""

import asyncio
import contextlib
import os
import time
from statistics import median

import grpc

import modelexpress as mx
from benchmarks.registry import RANKS, Workers, pin, prepare_for_many_connections
from benchmarks.rows import at_most
from modelexpress import p2p_pb2 as pb
from modelexpress.p2p_pb2_grpc import P2pServiceServicer, P2pServiceStub, add_P2pServiceServicer_to_server
from modelexpress.registry.convert import to_wire
from modelexpress.registry.rpc import server_options
from modelexpress.swarm.timing import back_off, sync_delay
from modelexpress.wire.swarm_pb2 import SyncRequest, SyncResponse
from modelexpress.wire.swarm_pb2_grpc import SwarmServiceServicer, SwarmServiceStub, add_SwarmServiceServicer_to_server
from tests.support.processes import MODELEXPRESS, RegistryProcess, Remote, free_port, run_command
from tests.support.workers import IDENTITY

COUNT, SOURCES = 8000, 16 * RANKS


class Targets:
    """Each has a connection of its own and makes a target's calls: it searches, and then syncs as a pull does."""

    def __init__(self, address):
        prepare_for_many_connections()
        self._address, self._assigned = address, []

    def run(self):
        """The seconds until the last one had an upstream."""

        async def run():
            options = [("grpc.use_local_subchannel_pool", 1)]
            channels = [grpc.aio.insecure_channel(self._address, options) for _ in range(COUNT)]
            stubs = [(P2pServiceStub(channel), SwarmServiceStub(channel)) for channel in channels]
            started = time.monotonic()
            await asyncio.gather(*(self._start(number, *pair) for number, pair in enumerate(stubs)))
            return max(self._assigned) - started

        return asyncio.run(run())

    async def _start(self, number, records, swarms):
        rank, began = number % RANKS, time.monotonic()
        search = pb.ListSourcesRequest(
            identity=to_wire(IDENTITY), status_filter=pb.SOURCE_STATUS_READY, worker_rank_filter=rank, limit=16
        )
        await retrying(records.ListSources, search)
        sync = SyncRequest(mx_source_id=IDENTITY.mx_source_id, rank=rank, manifest_id="m" * 32, keep_seconds=2.5)
        sync.MergeFrom(
            SyncRequest(worker_id=f"t{number}", endpoint="127.0.0.1:1", place={"host": f"t{number // RANKS}"})
        )
        while len(self._assigned) < COUNT:
            asked = time.monotonic()
            answer = await retrying(swarms.Sync, sync)
            if answer.upstreams and not sync.upstreams:
                self._assigned.append(time.monotonic())
            sync.upstreams.extend(upstream.worker_id for upstream in answer.upstreams)
            pause = back_off(time.monotonic() - asked)
            sync.keep_seconds = 2.5 + 3 * pause
            await asyncio.sleep(max(sync_delay(asked - began), pause))


async def retrying(call, request):
    """On a slow host a connection may time out, and a worker would call again."""
    for _ in range(5):
        with contextlib.suppress(grpc.aio.AioRpcError):
            return await call(request, timeout=120)
    return await call(request, timeout=120)


class BareServer(P2pServiceServicer, SwarmServiceServicer):
    """Answers the same calls with constants, which shows what gRPC alone costs in Python."""

    async def ListSources(self, request, context):
        return pb.ListSourcesResponse()

    async def Sync(self, request, context):
        return SyncResponse(upstreams=[{"worker_id": "source"}])

    def serve(self, address):
        async def serve():
            server = grpc.aio.server(options=server_options(1 << 20))
            add_P2pServiceServicer_to_server(self, server)
            add_SwarmServiceServicer_to_server(self, server)
            server.add_insecure_port(address)
            await server.start()
            await server.wait_for_termination()

        prepare_for_many_connections()
        asyncio.run(serve())


def seconds_to_assign(*, is_bare):
    with contextlib.ExitStack() as stack:
        if is_bare:
            address = f"127.0.0.1:{free_port()}"
            stack.callback((server := Remote(BareServer).begin("serve", address)).kill)
        else:
            stack.callback((server := RegistryProcess(command=MODELEXPRESS)).kill)
            stack.callback(Remote(Workers, address := server.address, SOURCES, 1).begin("run", 600).kill)
        stack.callback((targets := Remote(Targets, address)).kill)
        targets.finish()
        time.sleep(2)
        cores = sorted(os.sched_getaffinity(0))
        pin(server.process.pid, cores[:1])
        pin(targets.process.pid, cores[1:] or cores)
        return targets.run()


def seconds_to_list():
    """The whole command, and the part of that which is only Python starting."""

    def timed(*arguments):
        started = time.monotonic()
        done = run_command(*arguments, env={"MX_SERVER_ADDRESS": registry.address})
        done.check_returncode()
        return time.monotonic() - started, done.stdout

    with contextlib.ExitStack() as stack:
        stack.callback((registry := RegistryProcess()).kill)
        client = stack.enter_context(contextlib.closing(mx.MxClient(registry.address)))
        empty = median(timed("sources")[0] for _ in range(5))
        for number in range(COUNT):
            identity = mx.SourceIdentity(model_name=f"org/model-{number}", revision="1", dtype="bfloat16")
            client.publish_metadata(identity, pb.WorkerMetadata(status=pb.SOURCE_STATUS_READY), f"worker-{number}")
        runs = [timed("sources") for _ in range(5)]
        if any(text.count("org/model-") != COUNT for _, text in runs):
            raise AssertionError("`sources` left ids out")
        return median(seconds for seconds, _ in runs), empty


def run():
    full, empty = seconds_to_list()
    yield at_most("`sources` with 8,000 ids, seconds", full, 1, f"with none: {empty:.2f} s")
    seconds, bare = seconds_to_assign(is_bare=False), seconds_to_assign(is_bare=True)
    beside = f"a gRPC server that answers with constants: {bare:.1f} s"
    yield at_most("8,000 workers start at once, seconds until all are assigned", seconds, 5, beside)
