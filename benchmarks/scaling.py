"""How a pull's cost grows with the number of tensors and of bytes."""

from statistics import median

from benchmarks.contenders import ours_on_one_host
from benchmarks.rows import at_most

GIB = 1 << 30


def run():
    for transport in ("tcp", "nixl"):
        small, large = (median(ours_on_one_host(GIB, count, transport, 3)) for count in (100_000, 200))
        measure_name = f"100,000 tensors against 200, 1 GiB over {transport.upper()}, time"
        yield at_most(measure_name, small / large, 3, f"{small:.2f} s and {large:.2f} s")
    (short, little), (long, much) = (
        ours_on_one_host(int(size * GIB), 200, "tcp", 1, watch_memory=True)[0] for size in (0.8, 8)
    )
    yield at_most("8 GiB against 0.8 GiB over TCP, time", long / short, 11, f"{long:.2f} s and {short:.2f} s")
    added = f"{much / 1e6:.1f} MB and {little / 1e6:.1f} MB"
    yield at_most("The same, growth of the target's extra memory in MB", max(much - little, 0) / 1e6, 10, added)
