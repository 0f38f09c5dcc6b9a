"""One source and one target on this host, with nothing limiting the link."""

import mmap
import tempfile
from pathlib import Path
from statistics import median

import torch
import trustme

from benchmarks.contenders import LOOPBACK, Fleet, gloo, ours_on_one_host, plain_sockets, upstream
from benchmarks.rows import Row, at_least, at_most
from modelexpress.pieces.regions import HostMemory
from modelexpress.selftest.sockets import SETUPS
from modelexpress.transport.tcp.link import TcpLink
from tests.support.servers import certificates
from tests.support.workers import IDENTITY

GIB = 1 << 30
REPEATS = 5


def rate(times):
    return GIB / median(times) / 1e9


def move_nothing(worker):
    """70 GB of untouched address space, a link that reports each piece at once, and a digest that reads nothing."""
    memory = mmap.mmap(-1, 70 * 10**9, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    worker.weights = dict(
        zip(map(str, range(1000)), torch.frombuffer(memory, dtype=torch.uint8).chunk(1000), strict=True)
    )
    HostMemory.digests = lambda self, runs: [bytes(len(self._buffers(run)) and 16) for run in runs]
    TcpLink.read = lambda self, lane, pieces: ([piece] for piece in pieces)


def share_as_is(worker):
    worker.peer.share(IDENTITY, rank=0, weights=worker.weights)


def run():
    pair = [LOOPBACK] * 2
    times, their_idle = upstream(GIB, LOOPBACK, [LOOPBACK], tcp=False, repeats=REPEATS)
    local, theirs = rate(ours_on_one_host(GIB, 200, "auto", REPEATS)), rate(times)
    beside = f"GB/s: ours {local:.1f}, upstream {theirs:.1f}"
    yield at_least("1 GiB on one host, speed against upstream", local / theirs, 1.5, beside)
    fresh = rate(ours_on_one_host(GIB, 200, "auto", REPEATS, untouched=True))
    yield Row("The same into untouched memory, speed against touched", fresh / local, "none", True, f"{fresh:.1f} GB/s")

    mine, limit = rate(ours_on_one_host(GIB, 200, "tcp", REPEATS)), rate([plain_sockets(GIB, pair, SETUPS, REPEATS)])
    beside = f"GB/s: ours {mine:.1f}, sockets {limit:.1f}, gloo {rate([gloo(GIB, pair) for _ in range(3)]):.1f}"
    yield at_least("1 GiB over TCP, speed against the best plain sockets", mine / limit, 0.85, beside)
    theirs = rate(upstream(GIB, LOOPBACK, [LOOPBACK], tcp=True, repeats=REPEATS)[0])
    yield Row("The same against upstream", mine / theirs, "none; the aim is 4", True, f"upstream {theirs:.1f} GB/s")

    with tempfile.TemporaryDirectory() as folder:
        tls_dir = certificates(Path(folder), trustme.CA())
        secured = rate(ours_on_one_host(GIB, 200, "tcp", REPEATS, tls_dir=tls_dir))
        limit = rate([plain_sockets(GIB, pair, SETUPS, 3, tls_dir)])
    beside = f"GB/s: ours {secured:.1f}, sockets {limit:.1f}"
    yield at_least("1 GiB over TCP with TLS, speed against the best plain TLS sockets", secured / limit, 0.9, beside)

    with Fleet(GIB, transport="nixl") as fleet:
        (source,), (target,) = fleet.sources([LOOPBACK]), fleet.workers([LOOPBACK])
        target.load()
        yield at_most(
            "Idle source, % of a core", 100 * source.cpu_share_while_idle(10), 1, f"upstream {100 * their_idle:.0f}"
        )

    with Fleet(0, transport="tcp") as fleet:
        source, target = fleet.workers(pair)
        for worker in (source, target):
            worker.run(move_nothing)
        source.run(share_as_is)
        yield at_least("Pull loop over a transport that moves nothing, GB/s", 70 / target.load(), 100)
