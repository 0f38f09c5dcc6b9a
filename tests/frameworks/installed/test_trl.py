"""TRL and PEFT."""

import copy
import os
from types import SimpleNamespace

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import modelexpress as mx
from modelexpress.engines.api import EngineApi
from tests.engines.vllm.checkpoints import make
from tests.support.processes import finish_all

pytestmark = pytest.mark.refit


def test_grpo_trains_as_it_does_with_reloads_from_disk(registry, tmp_path):
    from examples.rl import run

    assert run.main(tmp_path, registry.address)


class Rank:
    """With a size of 0, it has no process group. It is also a stand-in for TRL's generation object."""

    mode, lora_sync = "server", False

    def __init__(self, rank, size, store):
        if size:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
            os.environ.update(MASTER_ADDR="127.0.0.1")
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
        from modelexpress.frameworks import trl_refit

        self.rank, self.adapter = rank, trl_refit
        trl_refit.enable(run="run", deltas=True)

    def train(self, model, url, folder, steps):
        from examples.rl import run

        _, equal = run.train(model, EngineApi(url, ""), folder, steps, from_disk=False)
        return accelerate.PartialState().num_processes, equal

    def _iter_named_params(self):
        for name in ("first", "second"):
            yield name, torch.full([4], self.value, device="meta" if self.is_broken else "cpu")

    def sync(self, value, broken_rank):
        self.value, self.is_broken, self.vllm_client = value, self.rank == broken_rank, SimpleNamespace(base_url="")
        self.adapter.update_vllm = lambda trainer, urls: trainer.wait()
        try:
            self.adapter.VLLMGeneration.sync_weights(self)
        except mx.RefitError as error:
            return str(error)


@pytest.mark.sweep
def test_the_server_holds_the_weights_of_a_job_with_two_ranks(registry, spawn, tmp_path):
    from examples.rl import run

    ranks = [spawn(Rank, rank, 2, tmp_path / "store") for rank in range(2)]
    model = run.make_model(tmp_path / "model")
    with run.serving(model, registry.address, tmp_path / "log") as server:
        digests = [server.request("/collective_rpc", {"method": "weight_digests"})]
        results = finish_all([rank.begin("train", model, server.url, tmp_path, 3) for rank in ranks], 400)
        assert results == [(2, [True] * 3)] * 2 and server.request("/weight_info")["weight_version"] == "2"
        assert server.request("/collective_rpc", {"method": "weight_digests"}) not in digests


@pytest.mark.parametrize("size", [0, 2], ids=["no-group", "two-ranks"])
def test_a_failure_on_one_rank_reaches_all_and_the_next_refit_works(size, spawn, rollout, tmp_path):
    ranks = [spawn(Rank, rank, size, tmp_path / "store") for rank in range(size or 1)]
    last = len(ranks) - 1

    def sync(value, broken_rank=None):
        return finish_all([rank.begin("sync", value, broken_rank) for rank in ranks])

    assert not any(sync(1.0))
    assert all(error.startswith(f"training rank {last}: first is not a dense") for error in sync(2.0, last))
    assert not any(sync(3.0))
    (reader := rollout(lambda name, tensor: tensor)).update(2)
    assert reader.holds(dict.fromkeys(["first", "second"], torch.full([4], 3.0)))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False),
        peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
        peft.LoHaConfig(target_modules=["q_proj"], init_weights=False),
    ],
    ids=lambda config: type(config).__name__,
)
def test_a_peft_model_is_refused_with_a_remedy_that_works(config, trainers, rollout, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(make("dense", tmp_path / "model"))
    names, (trainer,), reader = set(base.state_dict()), trainers(1), rollout(lambda name, tensor: tensor)
    model = peft.get_peft_model(base, config, adapter_name="policy")
    with pytest.raises(mx.RefitError, match=r"PEFT model.*copy.deepcopy\(model\).merge_and_unload"):
        trainer.publish(1, model.state_dict())
    trainer.publish(1, merged := copy.deepcopy(model).merge_and_unload())
    reader.update(1)
    assert set(reader.model) == names and reader.holds(merged.state_dict())
