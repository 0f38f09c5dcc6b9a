"""How a load's cost grows with the number of tensors, of bytes and of modules."""

import functools
from statistics import median

from torch import nn

import modelexpress as mx
from benchmarks.contenders import LOOPBACK, Fleet, ours_on_one_host
from benchmarks.peak import PeakMemory
from benchmarks.rows import at_most
from tests.support.workers import IDENTITY

GIB = 1 << 30


def load_again(worker):
    worker.peer.close()
    worker.peer = mx.Peer(worker.settings)
    return worker.load()


def time_and_memory(nbytes):
    """One target loads several times, since making a new one of 8 GiB takes far longer than a pull."""
    with Fleet(nbytes, transport="tcp") as fleet:
        _, (target,) = fleet.sources([LOOPBACK]), fleet.workers([LOOPBACK])
        added = target.run(memory_added_by_a_load)
        return median(target.run(load_again) for _ in range(5)), added


def memory_added_by_a_load(worker):
    meter = PeakMemory()
    worker.load()
    return meter.stop()


def use_layers(count, worker):
    worker.weights = nn.ModuleList(nn.Linear(8, 8) for _ in range(count))


def share_layers(worker):
    worker.peer.share(IDENTITY, rank=0, weights=worker.weights)


def time_and_memory_of_layers(count):
    with Fleet(0, transport="tcp") as fleet:
        source, target = fleet.workers([LOOPBACK] * 2)
        for worker in (source, target):
            worker.run(functools.partial(use_layers, count))
        source.run(share_layers)
        added = target.run(memory_added_by_a_load)
        return median(target.run(load_again) for _ in range(3)), added


def run():
    for transport in ("tcp", "nixl"):
        small, large = (median(ours_on_one_host(GIB, count, transport, 3)) for count in (100_000, 200))
        measure_name = f"100,000 tensors against 200, 1 GiB over {transport.upper()}, time"
        yield at_most(measure_name, small / large, 3, f"{small:.2f} s and {large:.2f} s")
    (short, little), (long, much) = (time_and_memory(int(size * GIB)) for size in (0.8, 8))
    yield at_most("8 GiB against 0.8 GiB over TCP, time", long / short, 11, f"{long:.2f} s and {short:.2f} s")
    added = f"{much / 1e6:.1f} MB and {little / 1e6:.1f} MB"
    yield at_most("The same, growth of the target's extra memory in MB", max(much - little, 0) / 1e6, 10, added)
    (short, little), (long, much) = map(time_and_memory_of_layers, (9_000, 90_000))
    yield at_most("90,000 layers against 9,000, time", long / short, 12, f"{long:.2f} s and {short:.2f} s")
    yield at_most("The same, extra memory", much / little, 12, f"{much / 1e6:.0f} MB and {little / 1e6:.0f} MB")
