"""SGLang's main families, from the zoo's checkpoints and through its walker."""

import pytest
import torch

from tests.engines.sglang.test_refit import refit
from tests.engines.vllm.checkpoints import YARN
from tests.engines.vllm.training import publish
from tests.zoo.checkpoints import make
from tests.zoo.formats import FORMATS
from tests.zoo.recipe import Recipe
from tests.zoo.recipes import RECIPES
from tests.zoo.state import describe, differing, fill_fresh_memory, reachable, text_of

pytestmark = pytest.mark.sglang

FAMILIES = [
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3NextForCausalLM",
    "DeepseekV3ForCausalLM",
    "Glm4MoeForCausalLM",
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "Phi3ForCausalLM",
    "GraniteForCausalLM",
    "NemotronHForCausalLM",
    "MiniMaxM2ForCausalLM",
    "LlavaForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3VLForConditionalGeneration",
]
# The fields of these models' published configs that only SGLang reads, and the only RoPE that it has for MLA on a CPU.
FOR_SGLANG = {
    "Qwen3NextForCausalLM": Recipe(published={"full_attention_interval": 3}),
    "DeepseekV3ForCausalLM": Recipe(changes=YARN),
    "Gemma2ForCausalLM": Recipe(published={"hidden_act": "gelu_pytorch_tanh"}),
}


@torch.no_grad()
def state(rank):
    return describe(rank.runner.model)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "Llava" in name else pytest.mark.sweep) for name in FAMILIES]
)
def test_a_family_loads_from_a_peer_with_equal_state(name, registry, start, spawn, tmp_path):
    spawn(Making).make(name, folder := tmp_path / "model")
    source, target = (start(folder, before=fill_fresh_memory) for _ in range(2))
    assert "origin=peer" in target.log()[0], source.log() + target.log()
    (expected,), (pulled,) = source.run(state), target.run(state)
    if differences := differing(expected, pulled):
        (again,) = start(folder, before=fill_fresh_memory, env={"MX_MODEL_REVISION": "other"}).run(state)
        assert not differences - differing(expected, again)


@torch.no_grad()
def tensors(rank):
    return {path: text_of(each) for path, each in reachable(rank.runner.model) if isinstance(each, torch.Tensor)}


@pytest.mark.refit
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("DeepseekV3ForCausalLM", "Block FP8"),
        # SGLang's own loader for Llama 4 without its tower passes over the experts, so a refit is refused.
        *(pytest.param(name, "bf16", marks=pytest.mark.sweep) for name in FAMILIES if name != "Llama4ForCausalLM"),
    ],
)
def test_a_refitted_family_has_the_tensors_of_a_storage_load(name, form, trainers, start, spawn, tmp_path):
    for seed in (1, 2):
        spawn(Making).make(name, tmp_path / str(seed), seed, form)
    replica, fresh = (start(tmp_path / seed, peers=False, before=fill_fresh_memory) for seed in "12")
    publish(trainers(1), 1, tmp_path / "2", unwrap=False)
    assert replica.run(tensors) != (expected := fresh.run(tensors))
    assert replica.run(refit, "1") == [""]
    assert not differing(*replica.run(tensors), *expected)


class Making:
    def make(self, name, folder, seed=1, form="bf16"):
        recipe = RECIPES.get(name, Recipe()) | FOR_SGLANG.get(name, Recipe()) | FORMATS.get(form, Recipe())
        make(name, recipe, folder, seed)
