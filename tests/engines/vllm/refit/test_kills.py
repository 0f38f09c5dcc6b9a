"""vLLM servers through 200 kills."""

import contextlib
import os
from collections import Counter

import pytest

import modelexpress as mx
from examples.refit import run, train
from modelexpress.cli.verify.replica import Replica
from tests.refit.kills import Watched, sweep

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.refit, pytest.mark.sweep]

# A server takes most of a minute to start again, so a rank is the victim less often.
VICTIMS = Counter(trainer=120, registry=56, rank=24)


class Server(Watched):
    rank_title = "VLLM::Worker"

    def __init__(self, replica):
        self._replica, self.url, self.pid, self.close = replica, replica.url, replica.process.pid, replica.close

    def version(self):
        return self._replica.request("/weight_info", timeout=20)["weight_version"]

    def is_paused(self):
        return self._replica.request("/is_paused", timeout=20)["is_paused"]

    def answers(self):
        return train.answers(self.url)


@pytest.mark.timeout(4800)
def test_it_serves_one_whole_version_and_names_it_or_refuses(
    checkpoint, start_registry, spawn, stack, tmp_path, monkeypatch
):
    folders = [checkpoint("moe", seed) for seed in (1, 2, 3)]

    def serve(tp):
        arguments = [str(folders[0]), f"--tensor-parallel-size={tp}", *run.FLAGS]
        replica = Replica(arguments, {**os.environ, "VLLM_SERVER_DEV_MODE": "1"}, tmp_path / f"tp{tp}.log", "")
        return Server(run.ready(stack.enter_context(contextlib.closing(replica))))

    outcomes = sweep(VICTIMS, serve, mx.update_vllm, folders, start_registry, spawn, monkeypatch)
    assert outcomes.keys() >= {("trainer", "old"), ("trainer", "refuses"), ("trainer", "new"), ("rank", "refuses")}
