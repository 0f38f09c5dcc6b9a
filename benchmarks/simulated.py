"""Fleets of 70 GB shards on 50 GB/s links, with 1 ms until a reader hears of a piece."""

from benchmarks.rows import at_most
from benchmarks.simulator import Fleet


def run():
    one, times = Fleet(1).run(), {}
    for receivers, limit in [(64, 1.15), (1000, 1.5)]:
        times[receivers] = Fleet(receivers).run()
        yield at_most(
            f"Simulated: {receivers:,} receivers against one, time", times[receivers] / one, limit, f"one {one:.2f} s"
        )
    slowed = max(Fleet(64, slow_every=10, seed=seed).run() for seed in range(3)) / times[64] - 1
    yield at_most(
        "Simulated: one of ten at quarter speed, % that the last healthy peer is slowed",
        100 * slowed,
        25,
        "64 receivers, worst of 3 seeds",
    )
