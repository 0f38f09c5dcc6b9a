"""SGLang's main families, from the zoo's checkpoints and through its walker."""

import pytest
import torch

from tests.engines.vllm.checkpoints import YARN
from tests.zoo.checkpoints import make
from tests.zoo.recipe import Recipe
from tests.zoo.recipes import RECIPES
from tests.zoo.state import describe, differing, fill_fresh_memory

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


class Making:
    def make(self, name, folder):
        make(name, RECIPES.get(name, Recipe()) | FOR_SGLANG.get(name, Recipe()), folder)
