"""Fleets of 70 GB shards on 50 GB/s links, with 1 ms until a reader hears of a piece."""

import sys

from benchmarks.rows import Row, at_most
from benchmarks.simulator import Fleet
from tests.support.processes import CONTEXT
from tests.support.schedules import check

FLEETS = [
    {"receivers": 1000},
    {"receivers": 1000, "call_seconds": 0.0003},
    {"receivers": 1},
    {"receivers": 64},
    *({"receivers": 64, "slow_every": 10, "seed": seed} for seed in range(3)),
]


def simulate(options):
    return Fleet(**options).run()


def faults_and_failures(seed):
    try:
        return check(seed), 0
    except AssertionError as error:
        print(error, file=sys.stderr)
        return 0, 1


def run():
    with CONTEXT.Pool(2) as pool:
        thousand, queued, one, few, *with_slow = pool.map(simulate, FLEETS, chunksize=1)
        faults, failures = map(sum, zip(*pool.map(faults_and_failures, range(10_000)), strict=True))
    yield at_most("Simulated: 64 receivers against one, time", few / one, 1.15, f"one {one:.2f} s")
    yield at_most("Simulated: 1,000 receivers against one, time", thousand / one, 1.5)
    yield Row("Simulated: the same if each registry call takes 0.3 ms", queued / one, "none", True, "")
    name = "Simulated: one in ten at quarter speed, % that the last healthy peer is slowed"
    yield at_most(name, 100 * (max(with_slow) / few - 1), 25, "64 receivers, worst of 3 seeds")
    name = "Simulated: of 10,000 fault schedules, those with a wrong piece, a hang or a needless storage load"
    yield at_most(name, failures, 0, f"{faults:,} faults")
