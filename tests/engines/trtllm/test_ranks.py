"""Two replicas of two ranks, each rank in a process of its own."""

import contextlib
import logging
import os
import sys
import time
from datetime import timedelta
from typing import NamedTuple

import pytest
import torch.distributed as dist

from modelexpress.settings import Settings
from tests.engines.trtllm import engine
from tests.support.processes import Remote, RemoteError, finish_all

EXPERT_PARALLEL = {"tp_size": 2, "moe_ep_size": 2}


class Outcome(NamedTuple):
    output: list
    reads: int
    line: str
    seconds: float


class Rank(logging.Handler):
    def __init__(self, rank, rendezvous):
        super().__init__()
        sys.modules.update(engine.modules())
        dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=30), 2, rank)
        logging.getLogger("modelexpress").addHandler(self)
        self.rank, self.loader, self.lines = rank, None, []

    def emit(self, record):
        if record.getMessage().startswith("loaded:"):
            self.lines.append(record.getMessage())

    def load(self, folder, url, transport="tcp", require_peers=False, **options):
        os.environ["MX_REQUIRE_PEERS"] = str(require_peers)
        os.environ["MX_TRANSPORT"], self.lines = transport, []
        self.loader = engine.ModelLoader(folder, url, rank=self.rank, **options)
        started = time.monotonic()
        self.loader.load()
        seconds, (line,) = time.monotonic() - started, self.lines if url else [""]
        return Outcome(self.loader.model(), self.loader.checkpoint_loader.reads, line, seconds)

    def spoil(self):
        self.loader.model.layers["1"].proj.table[-1] += 1

    def stop(self):
        if self.loader:
            self.loader.cleanup()


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        replicas = []
        for rendezvous in (tmp_path_factory.mktemp("gloo") / "store" for _ in range(2)):
            replicas.append([Remote(Rank, rank, rendezvous) for rank in range(2)])
            for rank in replicas[-1]:
                stack.callback(rank.kill)
        yield replicas


@pytest.fixture
def replicas(processes):
    yield processes
    finish_all([rank.begin("stop") for ranks in processes for rank in ranks], 40)


def load(ranks, *args, **options):
    return finish_all([rank.begin("load", *args, **options) for rank in ranks], 40)


def outputs(outcomes):
    return [outcome.output for outcome in outcomes]


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
@pytest.mark.slow
def test_cold_replicas_read_storage_once_and_each_rank_gets_its_shard(replicas, folder, url, transport):
    expected = outputs(load(replicas[0], folder, None, **EXPERT_PARALLEL))
    outcomes = load(replicas[0] + replicas[1], folder, url, transport, **EXPERT_PARALLEL)
    assert outputs(outcomes) == expected * 2
    assert [outcome.reads for outcome in outcomes] in ([1, 1, 0, 0], [0, 0, 1, 1])
    first, second = (outcome.line for outcome in outcomes if not outcome.reads)
    assert first.split()[2] == second.split()[2]  # The id.
    assert f'rank=1 shard="tp 1/2, ep 1/2" experts=2-3 transport={transport}' in second


def test_one_ranks_failed_pull_sends_every_rank_to_storage(replicas, folder, url):
    expected = outputs(load(replicas[0], folder, url, **EXPERT_PARALLEL))
    replicas[0][1].spoil()
    outcomes = load(replicas[1], folder, url, **EXPERT_PARALLEL)
    assert outputs(outcomes) == expected and [outcome.reads for outcome in outcomes] == [1, 1]
    assert "another rank of this replica cannot load from peers" in outcomes[0].line
    assert "failed its digest check" in outcomes[1].line


@pytest.mark.parametrize(("odd_one", "reason"), [({"qualified": False}, "qualified"), ({"transport": "?"}, "MX_TRANS")])
def test_a_rank_with_peers_off_still_votes(replicas, folder, url, odd_one, reason):
    expected = outputs(load(replicas[0], folder, url, **EXPERT_PARALLEL))
    replicas[1][0].begin("load", folder, url, **EXPERT_PARALLEL)
    replicas[1][1].begin("load", folder, url, **EXPERT_PARALLEL, **odd_one)
    outcomes = finish_all(replicas[1], 40)
    assert outputs(outcomes) == expected
    assert all(outcome.reads == 1 and reason in outcome.line for outcome in outcomes)


@pytest.mark.parametrize("reason", ["failed its digest check", "qualified"])
def test_with_peers_required_one_ranks_failure_fails_every_rank(replicas, folder, url, reason):
    load(replicas[0], folder, url, **EXPERT_PARALLEL)
    replicas[0][1].spoil()
    for rank, process in enumerate(replicas[1]):
        is_qualified = rank == 0 or reason != "qualified"
        process.begin("load", folder, url, require_peers=True, qualified=is_qualified, **EXPERT_PARALLEL)
    for process in replicas[1]:
        with pytest.raises(RemoteError, match=f"MX_REQUIRE_PEERS forbids reading storage, and .*{reason}"):
            process.finish(40)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "nixl"])
@pytest.mark.parametrize(("quirk", "partition"), [("", [2, 0]), ("", [0, 2]), ("placeholder", [2, 0])])
def test_a_rank_with_nothing_to_pull_neither_crashes_nor_holds_up_its_replica(
    replicas, folder, url, transport, quirk, partition
):
    options = {"pp_size": 2, "pp_partition": partition, "quirk": quirk}
    expected = outputs(load(replicas[0], folder, None, **options))
    load(replicas[0], folder, url, transport, **options)
    for source, target in (replicas, replicas[::-1]):  # The idle rank must also pass on its nothing.
        finish_all([rank.begin("stop") for rank in target])
        outcomes = load(target, folder, url, transport, **options)
        assert outputs(outcomes) == expected
        assert all(outcome.line.startswith("loaded: origin=peer") for outcome in outcomes)
        assert ["bytes=" in outcome.line for outcome in outcomes] == [layers > 0 for layers in partition]
        # Waiting for a piece that never comes would take at least this.
        assert max(outcome.seconds for outcome in outcomes) < Settings().stall_timeout
        finish_all([rank.begin("stop") for rank in source])
