"""One registry process under a large fleet's heartbeats, on each store."""

import asyncio
import contextlib
import gc
import os
import resource
import subprocess
import sys
import time
from statistics import median

import grpc

import modelexpress as mx
from benchmarks.contenders import Ours
from benchmarks.rows import at_most
from modelexpress import p2p_pb2 as pb
from modelexpress.p2p_pb2_grpc import P2pServiceStub
from modelexpress.processes import stat_fields
from modelexpress.pull.find import Finder
from modelexpress.registry import labels
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.client.trust import Trust
from modelexpress.registry.convert import to_wire
from modelexpress.settings import Address
from modelexpress.wire.swarm_pb2 import AttendRequest, SyncRequest
from modelexpress.wire.swarm_pb2_grpc import SwarmServiceStub
from tests.support.processes import MODELEXPRESS, RegistryProcess, Remote
from tests.support.servers import Forwarder, Valkey
from tests.support.workers import IDENTITY

RANKS = 8
INTERVAL = mx.Settings.model_fields["heartbeat_interval_secs"].default
ARRIVAL = 25  # Seconds over which the workers start.
WATCH = 1.5 * mx.Settings.model_fields["heartbeat_timeout_secs"].default  # Long enough for a false expiry to show.


def prepare_for_many_connections():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # A collection would stall every worker at once, which real ones do not do.


class Workers:
    """Each has its own connection and makes a source's calls. All serve one model, which is the hardest to look up."""

    def __init__(self, address, count, arrival):
        prepare_for_many_connections()
        self._address, self._count, self._arrival = address, count, arrival

    def run(self, seconds):
        async def run():
            until = time.monotonic() + seconds
            return sum(await asyncio.gather(*(self._work(number, until) for number in range(self._count))))

        return asyncio.run(run())

    async def _work(self, number, until):
        """Returns how many of its heartbeats failed, and one more if its open call broke."""
        await asyncio.sleep(self._arrival * number / self._count)
        name, rank, place = (
            f"vllm-7d9f8c6b5-{number:05}-0123456789ab",
            number % RANKS,
            {"host": f"{number // RANKS:016}"},
        )
        worker = {
            "worker_rank": rank,
            "status": pb.SOURCE_STATUS_READY,
            "topology": {**place, labels.MANIFEST: "m" * 32},
        }
        beat = SyncRequest(mx_source_id=IDENTITY.mx_source_id, rank=rank, manifest_id="m" * 32, worker_id=name)
        beat.MergeFrom(
            SyncRequest(endpoint="127.0.0.1:1", state="COMPLETE", place=place, keep_seconds=15, heartbeat=True)
        )
        async with grpc.aio.insecure_channel(self._address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            record = pb.PublishMetadataRequest(identity=to_wire(IDENTITY), worker=worker, worker_id=name)
            presence_call = SwarmServiceStub(channel).Attend(AttendRequest())
            with contextlib.suppress(grpc.RpcError):  # Its heartbeats then fail.
                await P2pServiceStub(channel).PublishMetadata(record, timeout=30)
            sync, failed, delay = SwarmServiceStub(channel).Sync, 0, INTERVAL
            while time.monotonic() < until:
                await asyncio.sleep(delay)
                try:
                    answer = await sync(beat, timeout=10)
                    failed, delay = failed + (not answer.listed), max(INTERVAL, answer.heartbeat_delay)
                except grpc.RpcError:
                    failed += 1
            return failed + presence_call.done()


def pin(pid, cores):
    """Left alone, the kernel puts two processes that wake each other on one core."""
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), cores)


def cpu_seconds(pid):
    return sum(map(int, stat_fields(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def under_load(store, count, arrival, seconds, crowded=False):
    """The median lookup, the workers ever stale, the failed heartbeats, and the registry's share of a core.

    If `crowded`, a busy loop takes half of the registry's core.
    """
    with contextlib.ExitStack() as stack:
        if store == "Valkey":
            stack.callback((valkey := Valkey()).kill)
        stack.callback((registry := RegistryProcess(store=store == "Valkey" and valkey.url, command=MODELEXPRESS)).kill)
        stack.callback((workers := Remote(Workers, registry.address, count, arrival)).kill)
        workers.finish()
        cores = sorted(os.sched_getaffinity(0))
        pin(registry.process.pid, cores[:1])
        pin(workers.process.pid, cores[1:] or cores)
        if crowded:
            stack.callback((neighbour := subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            pin(neighbour.pid, cores[:1])
        workers.begin("run", arrival + INTERVAL + seconds)
        time.sleep(arrival + INTERVAL)
        settings = mx.Settings(server_address=registry.address)
        # On a slow host the registry falls behind, which must show in the figures and not end the run.
        connection = stack.enter_context(contextlib.closing(Connection(Address.parse(registry.address), settings, 300)))
        finder, lookups, stale = Finder(connection, IDENTITY, 0, Trust(settings)), [], set()
        started, cpu = time.monotonic(), cpu_seconds(registry.process.pid)
        while (now := time.monotonic()) < started + seconds:
            for name in finder.listed()[:1]:
                connection.call(
                    "GetMetadata", pb.GetMetadataRequest(mx_source_id=IDENTITY.mx_source_id, worker_id=name)
                )
            lookups.append(time.monotonic() - now)
            if len(lookups) % 80 == 0:  # More often than a stale worker would take to return.
                listing = connection.call("ListSources", pb.ListSourcesRequest(status_filter=pb.SOURCE_STATUS_STALE))
                stale |= {ref.worker_id for ref in listing.instances}
            time.sleep(0.05)
        share = (cpu_seconds(registry.process.pid) - cpu) / seconds
        ready = connection.call("ListSources", pb.ListSourcesRequest(status_filter=pb.SOURCE_STATUS_READY)).instances
        return median(lookups), len(stale) + count - len(ready), workers.finish(), share


def bytes_per_heartbeat(tensors):
    """Of a real source, in both directions."""
    with contextlib.ExitStack() as stack:
        stack.callback((registry := RegistryProcess()).kill)
        tap = stack.enter_context(contextlib.closing(Forwarder([registry.port])))
        settings = {"server_address": tap.address, "transport": "tcp", "heartbeat_interval_secs": 0.05}
        stack.callback((source := Remote(Ours, None, tensors << 10, tensors, **settings)).kill)
        source.share()
        time.sleep(1)
        tap.seen.clear()
        time.sleep(3)
        seen = bytes(tap.seen)
        return len(seen) / seen.count(IDENTITY.mx_source_id.encode())


def run():
    for store in ("memory", "Valkey"):
        few, *_ = under_load(store, 100, INTERVAL, 10)
        many, expired, failed, share = under_load(store, 10_000, ARRIVAL, WATCH)
        beside = f"{100 * share:.0f}% of a core"
        yield at_most(
            f"10,000 workers on one registry, store in {store}: false expiries and failed heartbeats",
            expired + failed,
            0,
            beside,
        )
        beside = f"{many * 1000:.1f} ms and {few * 1000:.1f} ms"
        yield at_most(f"A lookup among 10,000 against 100, store in {store}, time", many / few, 2, beside)
    lookup, expired, failed, _ = under_load("memory", 10_000, ARRIVAL, WATCH, crowded=True)
    beside = f"{failed} failed heartbeats, and {lookup * 1000:.0f} ms for a lookup"
    yield at_most("10,000 workers on a registry with half a core: false expiries", expired, 0, beside)
    large, small = bytes_per_heartbeat(100_000), bytes_per_heartbeat(10)
    yield at_most(
        "Bytes per heartbeat, 100,000 tensors against 10", large / small, 1.05, f"{large:.0f} and {small:.0f}"
    )
