"""NeMo-RL is not installed. `Job` and `receive` are stand-ins that make the calls of its synchroniser and workers."""

import asyncio
import functools
import gc
import json
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import modelexpress as mx
from modelexpress.errors import SettingsError
from modelexpress.frameworks.nemo_rl_refit import CheckpointEngine
from modelexpress.refit.receiver.receiver import Receiver
from tests.refit.parties import moe, shard_of
from tests.support.hooks import changed
from tests.support.processes import wait_until

pytestmark = pytest.mark.refit

BUCKET = 1 << 18


def small(seed, **options):
    return moe(seed, hidden=64, **options)


def new_engine(**keys):
    return CheckpointEngine(bucket_size=BUCKET, **{"release_after_refit": False, **keys})


def send(engine, pairs):
    assert engine.get_target_weight_layout() is None
    asyncio.run(engine.send_weights(pair for pair in pairs))


def receive(engine, load):
    async def consume():
        async for batch in engine.receive_weight_batches():
            assert type(batch) is list and sum(tensor.nbytes for _, tensor in batch[:-1]) < BUCKET
            load(batch)

    assert not engine.shard_expert_weights
    asyncio.run(consume())


class Job:
    """Two policy ranks, and a rollout of two ranks with TP and EP."""

    def __init__(self, **keys):
        self.policy, self.rollout = [new_engine(**keys) for _ in range(2)], [new_engine(**keys) for _ in range(2)]
        self.models = [{name: t.clone() for name, t in self.shard(small(0), rank).items()} for rank in range(2)]

    def shard(self, weights, rank):
        return {name: shard_of(name, tensor, (rank, 2), (rank, 2)) for name, tensor in weights.items()}

    def connect(self):
        prepared = [{**engine.prepare(), "rank": n % 2} for n, engine in enumerate(self.policy + self.rollout)]
        common = {"train_world_size": 2, "rollout_world_size": 2, "metadata": json.loads(json.dumps(prepared))}
        for rank in range(2):
            self.rollout[rank].init_rollout_process_group(rollout_rank=rank, **common)
            self.policy[rank].init_policy_process_group(worker_rank=rank, **common)
        return self

    def load(self, rank, batch):
        for name, part in self.shard(dict(batch), rank).items():
            self.models[rank][name].copy_(part)

    def refit(self, weights, streams=(), receivers=(0, 1)):
        """Gives the errors of the policy's ranks, then of the rollout's."""
        with ThreadPoolExecutor(4) as pool:
            pulls = [pool.submit(receive, self.rollout[n], lambda batch, n=n: self.load(n, batch)) for n in receivers]
            sends = [pool.submit(send, self.policy[n], dict(streams).get(n, weights.items())) for n in range(2)]
        return [str(job.exception() or "") for job in sends + pulls]

    def holds(self, weights):
        return all(torch.equal(self.models[n][k], t) for n in range(2) for k, t in self.shard(weights, n).items())

    def installs(self, weights):
        assert self.refit(weights) == [""] * 4 and self.holds(weights)

    def finalize(self):
        for engine in self.policy + self.rollout:
            engine.finalize()


@pytest.fixture
def job(registry, stack):
    def job(**keys):
        made = Job(**keys)
        stack.callback(made.finalize)
        return made.connect()

    return job


@pytest.fixture
def pulls(monkeypatch):
    seen, pull = [], Receiver.pull

    def recording(receiver, version):
        seen.append((version.publication, pull(receiver, version)))

    monkeypatch.setattr(Receiver, "pull", recording)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("deltas", [False, True])
def test_each_rank_pulls_only_its_shard_of_each_refit(job, pulls, deltas):
    running = job(deltas=deltas)
    running.installs(small(1))
    running.installs(small(2, changed=0.01))
    shard = sum(tensor.nbytes for tensor in running.models[0].values())
    assert [pulled.shard_bytes for _, pulled in pulls] == [pytest.approx(shard, rel=0.02)] * 4
    assert [pulled.delta_bytes > 0 for _, pulled in pulls] == [False, False, deltas, deltas]


@pytest.mark.slow
def test_jobs_without_a_run_name_do_not_meet(job):
    first, second = job(), job()
    first.installs(small(1))
    second.installs(small(2))
    first.installs(small(3))


@pytest.mark.slow
def test_a_named_run_never_repeats_a_version_across_releases_and_restarts(job, pulls):
    running = job(run="grpo", release_after_refit=True)
    running.installs(small(1))
    running.finalize()
    running.connect().installs(small(2))
    running.finalize()
    job(run="grpo").installs(small(3))
    assert {publication.run for publication, _ in pulls} == {"grpo"} and len(
        {publication.version for publication, _ in pulls}
    ) == 3


def test_no_rank_installs_if_a_loader_fails_on_one_and_the_next_refit_works(job):
    running = job()
    kept = running.models[1].pop("1.out")
    errors = running.refit(small(1))
    running.models[1]["1.out"] = kept
    assert errors[:2] == ["", ""] and "rollout rank 1 could not pull it" in errors[2] and "1.out" in errors[3]
    assert running.holds(small(0))
    running.installs(small(2))


def test_planning_writes_nothing_that_the_loading_code_makes_itself(job):
    running, scales = job(), torch.zeros(3)
    load = running.load

    def load_with_scales(rank, batch):
        for _, tensor in batch:
            made = torch.tensor([0.0]).add_(tensor.flatten()[0].item() + 1)
            scales[rank].copy_(made[0])
            scales.data[2] = 5
            assert made.item() >= 1
        load(rank, batch)

    running.load = load_with_scales
    del running.models[1]["1.out"]
    assert all(running.refit(small(1))[2:]) and not scales.any()


class Logits(torch.nn.Identity):
    __module__ = "vllm.stand_in"


@pytest.mark.slow
def test_after_a_failed_install_no_rank_generates_until_a_refit_succeeds(job):
    running = job()
    running.installs(small(1))
    kept = running.models[1].pop("1.out")
    errors = running.refit(small(2))
    assert "rollout rank 1 could not install it" in errors[2] and "1.out" in errors[3]
    with pytest.raises(mx.RefitError, match="must not generate"):
        Logits()(1)
    running.models[1]["1.out"] = kept
    running.installs(small(3))
    assert Logits()(1) == 1


@pytest.mark.slow
def test_a_rollout_that_has_missed_a_refit_does_not_pass_it_off_as_the_next(job):
    running = job()
    running.installs(small(1))
    assert running.refit(small(2), receivers=[]) == ["", ""]
    with ThreadPoolExecutor(4) as pool:
        sends, load, once = [], running.load, threading.Lock()

        def send_while_installing(rank, batch):
            if once.acquire(blocking=False):
                sends.extend(pool.submit(send, engine, small(3).items()) for engine in running.policy)
            wait_until(lambda: len(sends) == 2 and all(job.done() for job in sends))
            load(rank, batch)

        pulls = [
            pool.submit(receive, running.rollout[n], functools.partial(send_while_installing, n)) for n in range(2)
        ]
        assert all("the policy is at refit 3" in str(job.exception()) for job in pulls)
    running.installs(small(4))


@pytest.mark.slow
def test_no_rank_installs_if_one_has_gone(job):
    running = job()
    running.installs(small(1))
    running.rollout[1].finalize()
    with changed(running.rollout[0]._settings, stall_timeout=1):
        assert "rollout rank 1 is missing" in running.refit(small(2), receivers=[0])[2]
    assert running.holds(small(1))


@pytest.mark.slow
def test_a_policy_rank_that_fails_finishes_its_stream_and_stays_in_step(job):
    running = job(transport="tcp")
    stream = iter([("meta", torch.empty(1, device="meta")), *small(1).items()])
    first, second = (changed(engine._settings, transfer_timeout=2) for engine in running.rollout)
    with first, second:
        errors = running.refit(small(1), streams={1: stream})
    assert "not a dense tensor" in errors[1] and all("trainer rank 1 has not published" in e for e in errors[2:])
    assert not list(stream) and running.holds(small(0))
    running.installs(small(2))


@pytest.mark.slow
def test_finalize_frees_memory_threads_and_sockets(job):
    def in_use():
        gc.collect()
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    running = job(release_after_refit=True)
    running.installs(small(1))
    running.finalize()  # Libraries keep some of what they open on first use.
    threads, files = in_use()
    running.connect().installs(small(2))
    copies = running.policy[0]._trainer._store._copies.values()
    held = [weakref.ref(item) for item in [*copies, *running.rollout[0]._rollout[0]._buffers]]
    del copies
    running.finalize()
    wait_until(lambda: (now := in_use())[0] <= threads and now[1] <= files and not any(ref() for ref in held), 5)
    with pytest.raises(mx.RefitError, match="init_policy_process_group"):
        send(running.policy[0], [])
    with pytest.raises(mx.RefitError, match="init_rollout_process_group"):
        receive(running.rollout[0], print)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"run": "a b"}, "run must be"),
        ({"deltas": "no"}, "true or false"),
        ({"deltas": True, "release_after_refit": True}, "Turn one of them off"),
        ({"server_adress": "registry:8001"}, "server_adress"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(SettingsError, match=message):
        new_engine(**keys)
