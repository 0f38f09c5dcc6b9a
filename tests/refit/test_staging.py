"""Where versions wait, and how often that memory is registered."""

import pytest
import torch

from modelexpress.model.memory import DeviceMemory
from modelexpress.model.weights import Weights
from modelexpress.refit.staging import StagingMemory
from modelexpress.transport.nixl.agent import Agent
from tests.refit.parties import Rollout, TrainerRank, moe, rows_of

pytestmark = pytest.mark.refit


def test_the_budget_is_never_passed_and_comes_back_with_the_last_view():
    memory, device = StagingMemory(100), torch.device("meta")
    view = memory.buffer(60, device)[10:]
    assert view.is_meta and memory.buffer(41, device).is_cpu and memory.like(torch.empty(10, device=device)).is_meta
    del view
    assert memory.buffer(100, device).is_meta and memory.on_device(1, torch.device("cpu")) is None


def count_registrations(party):
    register, party.registrations = Agent.register, []
    Agent.register = lambda agent, store: party.registrations.append(store) or register(agent, store)


def registrations(party):
    return len(party.registrations)


@pytest.mark.slow
def test_both_sides_register_once_for_a_run(registry, spawn):
    parties = trainer, reader = (
        spawn(TrainerRank, 0, 1, transport="nixl"),
        spawn(Rollout, settings={"transport": "nixl"}),
    )
    counts = []
    for party in parties:
        party.run(count_registrations)
    for version in range(1, 5):
        trainer.publish(version, version)
        reader.update(version)
        assert reader.holds_seed(version)
        counts.append([party.run(registrations) for party in parties])
    assert all(counts[0]) and counts[1:] == [counts[0]] * 3


def count_agents(party):
    create, party.agents = Agent.__init__, []
    Agent.__init__ = lambda agent, *args, **kwargs: party.agents.append(kwargs) or create(agent, *args, **kwargs)


def agents_started(party):
    return len(party.agents)


@pytest.mark.slow
def test_a_delta_starts_no_agent(registry, spawn):
    trainer, reader = spawn(TrainerRank, 0, 1, transport="nixl"), spawn(Rollout, settings={"transport": "nixl"})
    trainer.publish(1, 1)
    reader.update(1)
    reader.run(count_agents)
    for version in (2, 3):
        trainer.publish(version, version, changed=0.02, base=version - 1)
        assert reader.update(version).delta_bytes and reader.holds_seed(version, changed=0.02)
    trainer.publish(4, 4)
    reader.update(4)
    assert reader.holds_seed(4) and reader.run(agents_started) == 0


def test_the_device_path_carries_versions(trainers, rollout, monkeypatch):
    """The host's memory is treated as a device's is: staged, and digested in batches."""
    monkeypatch.setitem(Weights.__init__.__kwdefaults__, "host", DeviceMemory)
    group, reader = trainers(2, transport="tcp"), rollout(settings={"transport": "tcp"}, tp=(1, 2), ep=(0, 2))
    for version in (1, 2):
        group.publish(version, moe(version, hidden=64))
        reader.update(version)
        assert reader.holds(moe(version, hidden=64))


def publish_from_the_gpu(party, version):
    weights = {name: tensor.cuda() for name, tensor in moe(version).items()}
    party.trainer.publish(version, rows_of(weights, party.trainer.rank, 2), base=party.trainer.version)


class OnTheGpu(Rollout):
    def __init__(self, **options):
        torch.cuda.init()
        super().__init__(**options)

    def staged_bytes(self):
        by_name = self.receiver._blocks.by_name
        return sum(block.nbytes for blocks in by_name.values() for _, block in blocks if block.is_cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("theirs", [0, 10**9])
@pytest.mark.parametrize("ours", [0, 8 * 10**6, 10**9])
def test_between_gpus_within_any_budgets(theirs, ours, registry, spawn):
    group = [spawn(TrainerRank, rank, 2, refit_device_bytes=theirs) for rank in range(2)]
    reader = spawn(OnTheGpu, settings={"refit_device_bytes": ours})
    for version in (1, 2):
        for rank in group:
            rank.run(publish_from_the_gpu, version)
        reader.update(version)
        assert reader.holds_seed(version) and bool(ours) <= reader.staged_bytes() <= ours
