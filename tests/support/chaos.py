"""Kills, freezes and restarts sources, relays and the registry at seeded random moments, while fleets load."""

import contextlib
import random
import signal
import time
from collections import Counter

from tests.support.processes import RegistryProcess, Remote, finish_all
from tests.support.workers import Worker

MEGABYTES = 24
TARGETS = 4
FAULTS_PER_FLEET = 6


class Chaos(contextlib.ExitStack):
    def __init__(self, transport, seed):
        super().__init__()
        self.faults, self.origins = 0, Counter()
        self._random = random.Random(seed)
        # The cap stretches a pull to about a second, so that faults land inside it.
        self._settings = {
            "transport": transport,
            "max_upload_rate": "24MB/s",
            "stall_timeout": 0.5,
            "storage_stall_timeout": 3,
            "heartbeat_interval_secs": 0.3,
        }

    def run(self, faults):
        while self.faults < faults:
            with contextlib.ExitStack() as self._fleet:
                self._load_a_fleet()

    def _start_registry(self, port=0):
        self._registry = RegistryProcess(port)
        self._fleet.callback(self._registry.kill)

    def _spawn(self):
        worker = Remote(Worker, MEGABYTES, server_address=self._registry.address, **self._settings)
        self._fleet.callback(worker.kill)
        return worker

    def _load_a_fleet(self):
        chance = self._random
        self._start_registry()
        sources, targets = [self._spawn() for _ in range(chance.randint(1, 2))], [self._spawn() for _ in range(TARGETS)]
        finish_all([source.begin("share", 1) for source in sources] + targets)
        for target in targets:
            target.begin("load", 1)

        frozen, untouched = [], {*sources, self._registry}
        for _ in range(FAULTS_PER_FLEET):
            time.sleep(chance.uniform(0, 0.25))
            group, kill = chance.choice([sources or targets, targets, targets, None]), chance.random() < 0.5
            victim = chance.choice(group) if group else self._registry
            self.faults += victim not in frozen and any(t.is_busy() for t in targets if t not in frozen)
            untouched.discard(victim)
            frozen = [other for other in frozen if other is not victim]
            if not kill:
                victim.signal(signal.SIGSTOP)
                frozen.append(victim)
            elif group is None:
                victim.kill()
                self._start_registry(victim.port)
            else:
                victim.kill()
                group.remove(victim)
                targets.append(self._spawn().begin("load", 1))
            if frozen and chance.random() < 0.5:
                frozen.pop(0).signal(signal.SIGCONT)

        # These must finish without the ones that are still frozen.
        reports = finish_all([target for target in targets if target not in frozen], timeout=60)
        if len(untouched) > 1 and self._registry in untouched and any(r.origin == "storage" for r in reports):
            raise AssertionError(f"storage was read while a source was well: {[r.reason for r in reports]}")
        for victim in frozen:
            victim.signal(signal.SIGCONT)
        reports += finish_all([target for target in targets if target in frozen], timeout=60)
        self.origins.update(report.transport or report.origin for report in reports)
        # Also shows that every survivor is still alive.
        if not all(finish_all([worker.begin("holds", 1) for worker in sources + targets], timeout=20)):
            raise AssertionError("a survivor holds the wrong bytes")
