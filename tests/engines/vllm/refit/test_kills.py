"""A real server, while its trainer, its registry or its own rank is killed at seeded moments of an update."""

import contextlib
import os
import random
import signal
import time

import pytest

import modelexpress as mx
from examples.refit import run, train
from modelexpress.cli.verify.replica import Replica
from modelexpress.engines.api import ApiError, EngineApi
from modelexpress.processes import family
from modelexpress.threads import DaemonExecutor
from tests.engines.vllm.training import publish
from tests.support.processes import RemoteError, free_port

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.refit, pytest.mark.sweep]

# A server takes a minute to start again, so its rank is the victim less often.
VICTIMS = ["trainer"] * 140 + ["registry"] * 54 + ["rank"] * 6


class Driver:
    def __init__(self):
        self.trainer = mx.Trainer("run")

    def update(self, version, folder, url):
        started = time.monotonic()
        publish([self.trainer], version, folder)
        mx.update_vllm(self.trainer, url)
        return time.monotonic() - started


def state_of(server):
    """The version that it names, and its answers. None if it refuses to serve."""
    api = EngineApi(server.url, timeout=60)
    with contextlib.suppress(ApiError, OSError):
        for _ in range(100):  # A request of the dead driver's may still be under way.
            if api.request("/is_paused")["is_paused"]:
                return None
            version = api.request("/weight_info")["weight_version"]
            answers = answers_within(server, 5)
            if answers and version == api.request("/weight_info")["weight_version"]:
                return version, answers
    return None


def answers_within(server, seconds):
    job = DaemonExecutor().submit(train.answers, server.url)
    with contextlib.suppress(TimeoutError):
        return job.result(seconds)
    return None


@pytest.mark.timeout(3600)
def test_it_serves_one_whole_version_and_names_it_or_refuses(
    checkpoint, start_registry, spawn, stack, tmp_path, monkeypatch
):
    registry = start_registry(port=(port := free_port()))
    for name, value in {"MX_SERVER_ADDRESS": registry.address, "MX_STALL_TIMEOUT": "2", "MX_TRANSPORT": "tcp"}.items():
        monkeypatch.setenv(name, value)
    folders, generator = [checkpoint("moe", seed) for seed in (1, 2, 3)], random.Random(18)

    def serve():
        environment = {**os.environ, "VLLM_SERVER_DEV_MODE": "1"}
        replica = Replica([str(folders[0]), *run.FLAGS], environment, tmp_path / "log", "")
        return run.ready(stack.enter_context(contextlib.closing(replica)))

    server, driver, expected, outcomes = serve(), spawn(Driver), [], set()
    first = train.answers(server.url)
    for version, folder in enumerate(folders):
        seconds = driver.update(version, folder, server.url)
        expected.append(train.answers(server.url))
    assert first == expected[0] != expected[1] != expected[2] != first

    for version, victim in enumerate(generator.sample(VICTIMS, len(VICTIMS)), 3):
        driver.begin("update", version, folders[version % 3], server.url)
        time.sleep(generator.random() * seconds * 1.2)
        if victim == "trainer":
            driver.kill()
        elif victim == "registry":
            registry.kill()
            registry = start_registry(port=port)
        else:
            for pid in set(family(server.process.pid)) - {server.process.pid}:
                os.kill(pid, signal.SIGKILL)
        if victim != "trainer":
            with contextlib.suppress(RemoteError):
                driver.finish(120)
        if state := state_of(server):
            assert state[1] == expected[0 if state[0] == "default" else int(state[0]) % 3], (version, victim, state[0])
        outcomes.add((victim, "refuses" if not state else "new" if state[0] == str(version) else "old"))
        if victim == "trainer":
            driver = spawn(Driver)
        if victim == "rank":
            server.close()
            server = serve()
        if victim != "registry":
            driver.update(version, folders[version % 3], server.url)
            assert state_of(server) == (str(version), expected[version % 3])
    assert outcomes >= {("trainer", "old"), ("trainer", "refuses"), ("trainer", "new"), ("rank", "refuses")}
