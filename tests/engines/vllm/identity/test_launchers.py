"""vLLM as NeMo-RL starts it: one engine for each dp rank, tied together by VLLM_DP_*, each seeing only device 0."""

import os
import re

import numpy as np
import pytest

import modelexpress as mx
from modelexpress.p2p_pb2 import SOURCE_STATUS_READY
from tests.engines.vllm.checkpoints import sealed_and_weightless
from tests.engines.vllm.ranks import Rank
from tests.support.processes import finish_all, free_port

pytestmark = [pytest.mark.vllm, pytest.mark.generates]


class Engine(Rank):
    """Notes the name of each NIXL agent that it creates."""

    def __init__(self, model):
        from nixl import _bindings

        create, self._agents = _bindings.nixlAgent, []
        _bindings.nixlAgent = lambda name, config: self._agents.append(name) or create(name, config)
        # As in NeMo-RL, no argument says that there are other engines.
        super().__init__(model, enable_expert_parallel=True, distributed_executor_backend="uni")

    def agents(self):
        return self._agents

    def own_view(self):
        parallel = self.worker.vllm_config.parallel_config
        return self.worker.rank, self.worker.local_rank, parallel.data_parallel_rank_local

    def ports(self):
        """Those on which this process listens."""
        links = {os.path.realpath(entry.path).rpartition("/")[2] for entry in os.scandir("/proc/self/fd")}
        rows = [line.split() for table in ("tcp", "tcp6") for line in open(f"/proc/self/net/{table}")]  # noqa: SIM115
        return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}


def each(engines, method):
    return finish_all([engine.begin(method) for engine in engines])


def test_separate_dp_engines_get_their_own_rank_ports_and_agents(checkpoint, registry, spawn, config_of, tmp_path):
    from modelexpress.engines.vllm.identity import command

    full, bare = sealed_and_weightless(checkpoint("moe"), tmp_path)
    plan = mx.plan("nemo-rl", [f"policy.model_name={full}", "policy.generation.vllm_cfg.expert_parallel_size=2"])
    # One setting for the whole job, as Ray passes it on. Ephemeral ports could not collide anyway.
    bases = {"MX_WORKER_GRPC_PORT": 21_300, "MX_WORKER_DATA_PORT": 21_400}

    def start_replica(model):
        shared = {
            **plan.environment,
            **{name: str(port) for name, port in bases.items()},
            "CUDA_VISIBLE_DEVICES": "0",
            "VLLM_DP_MASTER_IP": "127.0.0.1",
            "VLLM_DP_MASTER_PORT": str(free_port()),
        }
        engines = [spawn(Engine, model, env=shared | rank.environment) for rank in plan.ranks]
        finish_all(engines)
        return engines

    sources, targets = start_replica(full), start_replica(bare)
    engines = sources + targets
    assert each(engines, "own_view") == [(0, 0, 0)] * 4

    # The same weights as a replica with vLLM's own data parallelism, and not those of a lone engine.
    source_id, lone_id = (command.resolve(config_of(full, "-ep", "-dp", dp))[0].mx_source_id for dp in "21")
    assert source_id != lone_id
    loads = [re.search(r"origin=(\w+) id=(\w+) rank=(\d+)", line).groups() for (line,) in each(engines, "load_lines")]
    assert loads == [(origin, source_id, rank) for origin in ("storage", "peer") for rank in "01"]

    for rank, ours, theirs in zip(plan.ranks, each(targets, "experts"), each(sources, "experts"), strict=True):
        assert set(ours) == {(layer, expert) for layer in (0, 1) for expert in rank.experts}
        assert all(np.array_equal(values, theirs[key]) for key, values in ours.items())
    assert each(targets, "answers") == each(sources, "answers")

    client = mx.MxClient()
    listed = client.list_sources(None, SOURCE_STATUS_READY).instances
    records = [client.get_metadata(ref.mx_source_id, ref.worker_id).worker for ref in listed]
    assert sorted(record.worker_rank for record in records) == [0, 0, 1, 1]
    assert len({record.worker_grpc_endpoint for record in records}) == 4
    listening = each(engines, "ports")
    for base in bases.values():
        taken = [ports & set(range(base, base + 64)) for ports in listening]
        assert [len(ports) for ports in taken] == [1] * 4 and len(set.union(*taken)) == 4
    agents = each(engines, "agents")
    assert all(agents) and len(set().union(*agents)) == sum(map(len, agents))
