"""Refits of engines that speculate."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.linear import LinearBase

from tests.engines.vllm.training import REFIT, failure_of_update, refit
from tests.zoo import cases

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.refit]


def what_the_draft_computes(rank):
    """Its linear layers are packed, so they are run."""
    draft, found = rank.worker.get_draft_model(), {}
    for name, layer in draft.named_modules():
        if isinstance(layer, LinearBase) and hasattr(layer, "cpu_linear"):
            found[name] = layer.cpu_linear(torch.ones(1, layer.input_size).bfloat16(), layer.weight, None).tolist()
    return found | {name: each.float().sum().item() for name, each in draft.named_parameters() if each.ndim == 1}


def test_a_draft_is_refitted_with_its_model(checkpoint, trainers, start):
    def with_draft(seed, **options):
        draft = {"method": "eagle", "model": str(checkpoint("eagle", seed)), "num_speculative_tokens": 2}
        return start(checkpoint("dense", seed), speculative_config=draft, **options)

    replica, fresh, (trainer,) = with_draft(1, **REFIT), with_draft(2, load_format="auto"), trainers(1)
    before, main = replica.run(what_the_draft_computes), load_file(checkpoint("dense", 2) / "model.safetensors")
    trainer.publish(1, main)
    refit(replica, 1)
    assert replica.run(what_the_draft_computes) == before != fresh.run(what_the_draft_computes)
    draft = {f"draft.{name}": t for name, t in load_file(checkpoint("eagle", 2) / "model.safetensors").items()}
    trainer.publish(2, main | {name: tensor for name, tensor in draft.items() if "fc" not in name})
    assert re.search("unchanged: for the draft, .* does not fill model.fc", replica.run(failure_of_update, 2)[0])
    trainer.publish(3, main | draft)
    refit(replica, 3)
    assert (replica.run(what_the_draft_computes), replica.answers()) == (
        fresh.run(what_the_draft_computes),
        fresh.answers(),
    )


def test_a_draft_inside_the_checkpoint_follows_it(trainers, start, tmp_path):
    cases.make("DeepSeekMTPModel", first := tmp_path / "first")
    second, options = shutil.copytree(first, tmp_path / "second"), cases.recipe_for("DeepSeekMTPModel").options
    for path in second.glob("*.safetensors"):
        save_file(weights := {name: (tensor * 1.5).to(tensor.dtype) for name, tensor in load_file(path).items()}, path)
    options = {**options, "attention_backend": "CPU_MLA"}
    replica, fresh = start(first, **options, **REFIT), start(second, **options, load_format="auto")
    before = replica.run(what_the_draft_computes)
    trainers(1)[0].publish(1, weights)
    refit(replica, 1)
    assert replica.run(what_the_draft_computes) == fresh.run(what_the_draft_computes) != before, replica.log()
    assert replica.answers() == fresh.answers()
