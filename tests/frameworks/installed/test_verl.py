"""verl's own manager, workers and registry, under Ray. The actor's model and the rollout's engine are stand-ins."""

import asyncio
import os
from types import SimpleNamespace

import pytest
import ray
import torch
from verl.checkpoint_engine import base
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig

from modelexpress.frameworks import verl_refit
from modelexpress.transport.nixl.agent import Agent
from tests.refit.parties import moe
from tests.support.processes import ROOT

pytestmark = pytest.mark.refit

BUCKET = 1 << 20


def equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def test_a_rollout_gets_whole_tensors_a_bucket_at_a_time_and_registers_once(registry, stack, monkeypatch, caplog):
    caplog.set_level("INFO", "modelexpress")
    options = {"bucket_size": BUCKET, "transport": "nixl"}
    engines = [base.CheckpointEngineRegistry.new("modelexpress", is_master=not n, **options) for n in range(4)]
    register, registered, counts = Agent.register, [], []
    monkeypatch.setattr(Agent, "register", lambda agent, store: registered.append(store) or register(agent, store))
    for engine in engines:
        stack.callback(engine.close)

    async def receive(engine):
        received, held = {}, 0
        async for name, tensor in engine.receive_weights(global_steps=0):
            received[name], held = tensor, max(held, sum(receiver.nbytes for receiver in engine._receivers))
        return received, held

    async def update(weights):
        for engine in engines[:2]:
            await engine.send_weights(iter(weights.items()), global_steps=0)
        return await asyncio.gather(*map(receive, engines[2:]))

    for seed in (1, 2, 3):
        sides = verl_refit.CheckpointEngine.build_topology(2, 2, [engine.prepare() for engine in engines])
        for number, engine in enumerate(engines):
            engine.init_process_group(**{name: values[number % 2] for name, values in sides[number // 2].items()})
        for received, held in asyncio.run(update(weights := moe(seed, hidden=128, layers=4))):
            assert equal(received, weights) and held <= 2 * BUCKET
        counts.append(len(registered))
    assert 0 < counts[0] == counts[-1]
    assert "pulled: run=verl-" in caplog.text


class Actor(Worker):
    """What verl's own actor does with its checkpoint engine."""

    def __init__(self, config):
        super().__init__()
        base.import_external_libs(config.custom_backend_module)
        self.engine = base.CheckpointEngineRegistry.new(config.backend, is_master=self.rank == 0, bucket_size=BUCKET)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode=None):
        return await self.engine.send_weights(iter(moe(global_steps).items()), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class SavingAdapter:
    def __init__(self, path):
        self.path = path

    async def update_weights(self, weights, global_steps, wire_format):
        torch.save({name: tensor async for name, tensor in weights}, self.path)


async def nothing(**options):
    pass


@pytest.mark.sweep
def test_verls_manager_updates_its_worker(registry, stack, tmp_path):
    variables = {
        "PYTHONPATH": f"{ROOT}:{ROOT}/.build/rl/site-packages",
        "MX_SERVER_ADDRESS": os.environ["MX_SERVER_ADDRESS"],
    }
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    options = {"include_dashboard": False, "object_store_memory": 100 << 20, "_node_ip_address": "127.0.0.1"}
    ray.init(num_cpus=8, runtime_env={"env_vars": variables}, **options)
    stack.callback(ray.shutdown)
    config = CheckpointEngineConfig(backend="modelexpress", custom_backend_module=verl_refit.__name__)

    def group(kind, size, *arguments):
        pool = RayResourcePool([size], use_gpu=False, name_prefix=kind.__name__, max_colocate_count=1)
        return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(kind), *arguments))

    rollout = RolloutConfig(name="vllm", checkpoint_engine=config), None, SavingAdapter(tmp_path / "weights")
    steps = dict.fromkeys(["abort_all_requests", "release_kv_cache", "resume_kv_cache", "resume_generation"], nothing)
    replica = SimpleNamespace(workers=group(base.CheckpointEngineWorker, 1, *rollout).workers, **steps)
    manager = base.CheckpointEngineManager(config, group(Actor, 2, config), [replica])
    for step in (1, 2):
        assert manager.update_weights(step)["perf/mx_publish_time"] > 0
        assert equal(torch.load(tmp_path / "weights"), moe(step))
