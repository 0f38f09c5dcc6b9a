"""TRL and PEFT."""

import copy

import peft
import pytest
import transformers

import modelexpress as mx
from tests.engines.vllm.checkpoints import make

pytestmark = pytest.mark.refit


def test_grpo_trains_as_it_does_with_reloads_from_disk(registry, tmp_path):
    from examples.rl import run

    assert run.main(tmp_path, registry.address)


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
