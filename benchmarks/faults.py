"""A cold start, and a long run of random faults."""

import tempfile
from pathlib import Path

from benchmarks.contenders import Fleet
from benchmarks.rows import at_least, at_most
from tests.support.chaos import Chaos
from tests.support.processes import Remote, finish_all
from tests.support.workers import Worker

FAULTS_PER_TRANSPORT = 100


def run():
    with Fleet(0) as fleet, tempfile.NamedTemporaryFile() as note:
        replicas = [Remote(Worker, 64, **fleet.settings) for _ in range(8)]
        for replica in replicas:
            fleet.callback(replica.kill)
        finish_all(replicas)
        finish_all([replica.begin("load", 1, storage_seconds=2, note=note.name) for replica in replicas])
        yield at_most("8 cold replicas, storage loads", len(Path(note.name).read_text().split()), 1)

    for transport in ("tcp", "auto"):
        with Chaos(transport, seed=1) as chaos:
            chaos.run(FAULTS_PER_TRANSPORT)
        loads = ", ".join(f"{count} {origin}" for origin, count in sorted(chaos.origins.items()))
        name = f"MX_TRANSPORT={transport}"
        yield at_least(
            f"Random faults in mid-load that every survivor got through with correct bytes, {name}",
            chaos.faults,
            100,
            f"loads: {loads}",
        )
