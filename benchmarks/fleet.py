"""Fleets of real processes: a long cold start, rolling restarts through registry faults, and a killed worker."""

import contextlib
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import modelexpress as mx
from benchmarks.rows import at_most
from modelexpress import p2p_pb2 as pb
from modelexpress.load import from_peers
from tests.support.processes import RegistryProcess, Remote, finish_all, free_port, wait_until
from tests.support.workers import IDENTITY, Worker

WORKERS, BATCH, ROUNDS = 20, 4, 3
STORAGE_SECONDS = 360
LONGEST_OUTAGE = 10


class LargeModel(Worker):
    """Holds 6 MB, and gets the default settings of a model that is slow to read."""

    def __init__(self, **settings):
        from_peers._LARGE_BYTES = 0
        super().__init__(**settings)


class Fleet(contextlib.ExitStack):
    def __init__(self, **settings):
        super().__init__()
        self.registry = RegistryProcess(port=free_port())
        self.callback(lambda: self.registry.kill())
        self.settings = {"server_address": self.registry.address, **settings}
        self._note = self.enter_context(tempfile.NamedTemporaryFile()).name  # noqa: SIM115

    def spawn(self, count):
        workers = [Remote(LargeModel, **self.settings) for _ in range(count)]
        for worker in workers:
            self.callback(worker.kill)
        finish_all(workers)
        return workers

    def begin_loads(self, workers, storage_seconds=1):
        return [worker.begin("load", 1, storage_seconds=storage_seconds, note=self._note) for worker in workers]

    def finish_loads(self, workers, timeout=150):
        finish_all(workers, timeout)
        if not all(worker.holds(1) for worker in workers):
            raise AssertionError("a worker holds wrong weights")

    @property
    def storage_reads(self):
        return len(Path(self._note).read_text().split())

    def strike_registry(self, chance):
        time.sleep(chance.uniform(0, 1))
        is_frozen = chance.random() < 0.5
        self.registry.signal(signal.SIGSTOP) if is_frozen else self.registry.kill()
        time.sleep(chance.uniform(0, LONGEST_OUTAGE))
        if is_frozen:
            self.registry.signal(signal.SIGCONT)
        else:
            self.registry = RegistryProcess(port=self.registry.port)


def long_cold_start():
    with Fleet() as fleet:
        workers = fleet.begin_loads(fleet.spawn(WORKERS + 1), STORAGE_SECONDS)
        fleet.finish_loads(workers, STORAGE_SECONDS + 60)
        return fleet.storage_reads


def rolling_restarts(seed):
    """Each batch gets a fault of the registry, and its old workers are stopped while the new ones pull."""
    chance = random.Random(seed)
    with Fleet(max_upload_rate="2MB/s") as fleet:
        fleet.finish_loads(workers := fleet.begin_loads(fleet.spawn(WORKERS)))
        for _ in range(batches := ROUNDS * WORKERS // BATCH):
            old, new = workers[:BATCH], fleet.spawn(BATCH)
            (fault := threading.Thread(target=fleet.strike_registry, args=(random.Random(chance.random()),))).start()
            time.sleep(chance.uniform(0, 1))
            fleet.begin_loads(new)
            for worker in old:
                time.sleep(chance.uniform(0, 0.3))
                worker.signal(signal.SIGTERM)
            fleet.finish_loads(new)
            fault.join()
            wait_until(lambda old=old: not any(worker.process.is_alive() for worker in old), 30)
            workers = workers[BATCH:] + new
        return fleet.storage_reads, batches


def seconds_listed_after(number):
    with Fleet() as fleet, contextlib.closing(mx.MxClient(fleet.registry.address)) as client:
        fleet.finish_loads(workers := fleet.begin_loads(fleet.spawn(1)))
        workers[0].signal(number)
        started = time.monotonic()
        wait_until(lambda: not client.list_sources(IDENTITY, pb.SOURCE_STATUS_READY).instances, 120)
        return time.monotonic() - started


def run():
    frozen = f"one that goes silent, as a lost host does: {seconds_listed_after(signal.SIGSTOP):.1f} s"
    yield at_most("Seconds that a killed worker stays listed", seconds_listed_after(signal.SIGKILL), 10, frozen)
    reads, faults = rolling_restarts(seed=1)
    yield at_most("20 workers restarted three times over, storage loads", reads, 1, f"{faults} faults of the registry")
    yield at_most("20 waiters and a storage load of 6 minutes, storage loads", long_cold_start(), 1)
