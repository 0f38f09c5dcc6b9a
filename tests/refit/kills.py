"""Two real servers, while their trainer, their registry or a rank is killed at seeded moments of an update."""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import wait

import modelexpress as mx
from modelexpress.processes import family, proc_file
from modelexpress.threads import DaemonExecutor
from tests.engines.vllm.training import publish
from tests.support.processes import RemoteError, free_port

SETTINGS = {"MX_STALL_TIMEOUT": "2", "MX_TRANSFER_TIMEOUT": "40", "MX_TRANSPORT": "tcp"}


class Driver:
    def __init__(self, update):
        self.trainer, self._update = mx.Trainer("run"), update

    def update(self, version, folder, urls):
        started = time.monotonic()
        publish([self.trainer], version, folder)
        self._update(self.trainer, urls)
        return time.monotonic() - started


class Watched:
    """A subclass gives `url`, `pid`, `rank_title`, `version()`, `is_paused()`, `answers()` and `close()`."""

    held_up = None

    def state(self):
        """The version that it names, and its answers. None if it refuses to serve."""
        with contextlib.suppress(mx.ModelExpressError, OSError, RuntimeError):
            for _ in range(10):  # A request of the dead driver's may still be under way.
                if self.is_paused():
                    return None
                version, job = self.version(), DaemonExecutor().submit(self.answers)
                if wait([job], 20).not_done:
                    self.held_up = job
                    return None
                if version == self.version():
                    return version, job.result()
        return None

    def kill_a_rank(self, generator):
        ranks = [pid for pid in family(self.pid) if self.rank_title in proc_file(pid, "comm")]
        assert len(ranks) == 2, [proc_file(pid, "comm") for pid in family(self.pid)]
        os.kill(generator.choice(sorted(ranks)), signal.SIGKILL)


def sweep(victims, serve, update, folders, start_registry, spawn, monkeypatch):
    """`serve(tp)` starts a server of the first folder. Returns how often each victim left which kind of state."""
    registry = start_registry(port=(port := free_port()))
    for name, value in {"MX_SERVER_ADDRESS": registry.address, **SETTINGS}.items():
        monkeypatch.setenv(name, value)
    servers, driver, generator = [serve(1), serve(2)], spawn(Driver, update), random.Random(18)
    first, expected, outcomes = [server.answers() for server in servers], [], Counter()

    def begin_update(version):
        return driver.begin("update", version, folders[version % 3], [server.url for server in servers])

    for version in range(3):
        seconds = begin_update(version).finish()
        expected.append([server.answers() for server in servers])
    assert all(a == b != c != d != a for a, b, c, d in zip(first, *expected, strict=True))

    for version, victim in enumerate(generator.sample(list(victims.elements()), victims.total()), 3):
        has_succeeded = False
        begin_update(version)
        time.sleep(generator.random() * seconds * 1.2)
        if victim == "trainer":
            driver.kill()
        else:
            if victim == "registry":
                registry.kill()
                registry = start_registry(port=port)
            else:
                servers[1].kill_a_rank(generator)
            with contextlib.suppress(RemoteError):
                has_succeeded = bool(driver.finish(120))
        for number, state in enumerate(server.state() for server in servers):
            if state:
                named = 0 if state[0] == "default" else int(state[0])
                assert state[1] == expected[named % 3][number], (version, victim, number, state[0])
            role = "a neighbour's rank" if (victim, number) == ("rank", 0) else victim
            outcome = "refuses" if not state else "new" if state[0] == str(version) else "old"
            assert outcome == "new" or not has_succeeded or role == "rank", (version, victim, number, outcome)
            outcomes[role, outcome] += 1
        if victim == "trainer":
            driver = spawn(Driver, update)
        if victim == "rank":
            servers[1].close()
            servers[1] = serve(2)
        if victim != "registry":
            begin_update(version).finish()
            for server, answers in zip(servers, expected[version % 3], strict=True):
                # A request that a paused server has held runs on the repaired weights. The first may have got by.
                held_up, server.held_up = server.held_up, None
                assert not held_up or held_up.result(60)[-1] == answers[-1]
                assert server.state() == (str(version), answers)
            seconds = begin_update(version).finish()  # The host's speed drifts, and a repair takes longer than most.
    print(sorted(outcomes.items()))
    assert not outcomes["registry", "refuses"] and not outcomes["a neighbour's rank", "refuses"]
    return outcomes
