"""Real vLLM engines behind the checkpoint engine. NeMo-RL is not installed: `connect` and `receive` are stand-ins
for its worker extension, which passes each batch straight to the live model's `load_weights`."""

import asyncio
import functools

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

from modelexpress.frameworks.nemo_rl_refit import CheckpointEngine
from tests.engines.vllm.training import REFIT
from tests.support.processes import RemoteError, finish_all

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.refit]

KEYS = {"bucket_size": 1 << 19, "release_after_refit": False}


def keep_weights_plain():
    """As on a GPU. The CPU back end would pack them, and leave nothing for `load_weights` to fill."""
    import torch
    from vllm.model_executor.layers import utils

    def plain(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    utils.dispatch_cpu_unquantized_gemm = plain


def connect(rank, topology, first=0, **keys):
    rank.engine = CheckpointEngine(**KEYS, **keys)
    rank.engine.init_rollout_process_group(rollout_rank=first + dist.get_rank(), **topology)


def receive(rank):
    async def consume():
        async for batch in rank.engine.receive_weight_batches():
            rank.worker.model_runner.model.load_weights(weights=batch)

    asyncio.run(consume())


@pytest.mark.parametrize(("kind", "size"), [("dense", 2), ("tied", 1)])
def test_dummy_weights_are_replaced_and_then_updated(kind, size, checkpoint, registry, start, stack):
    options = {"before": keep_weights_plain, "tensor_parallel_size": size}
    replica, policy = start(checkpoint(kind), load_format="dummy", **options), CheckpointEngine(**KEYS)
    stack.callback(policy.finalize)
    topology = {"train_world_size": 1, "rollout_world_size": size, "metadata": [policy.prepare()]}
    policy.init_policy_process_group(worker_rank=0, **topology)
    replica.run(connect, topology)
    answers = [replica.answers()]
    for seed in (1, 2):
        pulling = [rank.begin("run", receive) for rank in replica.ranks]
        asyncio.run(policy.send_weights(iter(load_file(checkpoint(kind, seed) / "model.safetensors").items())))
        finish_all(pulling)
        answers.append(replica.answers())
    replica.kill()
    assert answers[0] != answers[1] != answers[2] == start(checkpoint(kind, 2), load_format="auto", **options).answers()


def fail_the_next_install(rank):
    model = rank.worker.model_runner.model

    def fail(weights):
        del model.load_weights
        raise MemoryError("out of memory")

    model.load_weights = fail


def test_after_one_rank_fails_to_install_the_other_replica_does_not_generate(checkpoint, registry, start, stack):
    replicas = [start(checkpoint("dense"), load_format="dummy", before=keep_weights_plain) for _ in range(2)]
    policy = CheckpointEngine(**KEYS)
    stack.callback(policy.finalize)
    topology = {"train_world_size": 1, "rollout_world_size": 2, "metadata": [policy.prepare()]}
    policy.init_policy_process_group(worker_rank=0, **topology)
    for number, replica in enumerate(replicas):
        replica.run(connect, topology, number)

    def refit(seed):
        pulling = [replica.ranks[0].begin("run", receive) for replica in replicas]
        asyncio.run(policy.send_weights(iter(load_file(checkpoint("dense", seed) / "model.safetensors").items())))
        return pulling

    finish_all(refit(1))
    replicas[1].run(fail_the_next_install)
    for rank, message in zip(refit(2), ["rank 1 could not install", "out of memory"], strict=True):
        with pytest.raises(RemoteError, match=message):
            rank.finish()
    for replica in replicas:
        with pytest.raises(RemoteError, match="must not generate until a refit succeeds"):
            replica.answers()


def test_a_worker_goes_on_sharing_and_a_replica_joins_from_it(checkpoint, registry, start, stack):
    replica = start(checkpoint("dense"), load_format="dummy", **REFIT)
    stack.callback((policy := CheckpointEngine(**KEYS, run="run")).finalize)
    topology = {"train_world_size": 1, "rollout_world_size": 1, "metadata": [policy.prepare()]}
    policy.init_policy_process_group(worker_rank=0, **topology)
    replica.run(functools.partial(connect, run="run"), topology)
    for seed, lacking in [(1, "model.norm.weight"), (1, ""), (2, "")]:
        pulling = replica.ranks[0].begin("run", receive)
        weights = load_file(checkpoint("dense", seed) / "model.safetensors")
        asyncio.run(policy.send_weights(pair for pair in weights.items() if pair[0] != lacking))
        pulling.finish()
    assert next(line for line in replica.log()[0] if "not shared" in line).endswith("leaves out model.norm.weight")
    policy.finalize()
    joiner = start(checkpoint("dense"), load_format="dummy", env={"MX_RUN": "run"}, **REFIT)
    assert "origin=peer" in joiner.load_lines()[0][0]
    assert joiner.answers() == replica.answers() == start(checkpoint("dense", 2), load_format="auto").answers()
