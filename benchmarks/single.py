"""One source and one target on this host, with nothing limiting the link."""

import mmap
import tempfile
from pathlib import Path
from statistics import median

import torch
import trustme

from benchmarks.contenders import LOOPBACK, Fleet, gloo, ours_on_one_host, plain_socket, upstream
from benchmarks.rows import Row, at_least, at_most
from modelexpress.transport.tcp import TcpLink
from modelexpress.weights.memory import HostMemory
from tests.servers import certificates
from tests.workers import IDENTITY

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
    HostMemory.digest = lambda self, piece: bytes(len(self.outgoing(piece)) and 16)
    TcpLink.read = lambda self, lane, pieces, access: iter(pieces)


def share_as_is(worker):
    worker.peer.share(IDENTITY, rank=0, weights=worker.weights)


def run():
    pair, ours = [LOOPBACK] * 2, {}
    others = (
        f"gloo {rate([gloo(GIB, pair) for _ in range(3)]):.1f}, "
        f"one socket {rate([plain_socket(GIB, pair) for _ in range(3)]):.1f}"
    )
    for transport, label, limit in [("tcp", "TCP", 4), ("nixl", "NIXL on one host", 1)]:
        times, their_idle = upstream(GIB, LOOPBACK, [LOOPBACK], tcp=transport == "tcp", repeats=REPEATS)
        mine = ours[transport] = rate(ours_on_one_host(GIB, 200, transport, REPEATS))
        beside = f"GB/s: ours {mine:.1f}, upstream {rate(times):.1f}" + (f", {others}" if transport == "tcp" else "")
        yield at_least(f"1 GiB over {label}, speed against upstream", mine / rate(times), limit, beside)

    with tempfile.TemporaryDirectory() as folder:
        secured = rate(ours_on_one_host(GIB, 200, "tcp", 3, tls_dir=certificates(Path(folder), trustme.CA())))
    yield Row(
        "1 GiB over TCP with TLS, speed against without", secured / ours["tcp"], "none", True, f"{secured:.1f} GB/s"
    )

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
