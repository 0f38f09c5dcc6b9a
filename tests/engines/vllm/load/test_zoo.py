"""A sample of `make zoo`, with one model of each kind."""

import re

import pytest
import torch

import tests.engines.vllm.preload  # noqa: F401  # isort: skip
from modelexpress.model.build.record import PlaceholderBuild
from tests.support.processes import ROOT
from tests.zoo import cases
from tests.zoo.trial import DIFFERENT, EQUAL_OUTPUTS, EQUAL_STATE, Trial

pytestmark = [pytest.mark.vllm, pytest.mark.generates]

SAMPLE = {
    "DeepSeekMTPModel": EQUAL_OUTPUTS,  # MLA, experts and a draft.
    "DFlashDraftModel": EQUAL_STATE,  # It derives tensors as it reads.
    "MedusaModel": EQUAL_STATE,  # It creates one.
    "LlavaForConditionalGeneration": EQUAL_STATE,  # It has a tower, and drops tensors.
    "Qwen3NextForCausalLM": EQUAL_STATE,  # A hybrid.
    "DeepseekV32ForCausalLM": EQUAL_STATE,  # Sparse attention's scratch space.
    "BertModel": EQUAL_STATE,
    "TransformersForCausalLM": EQUAL_STATE,
    "GPTQ, dense": EQUAL_STATE,
    "Block FP8, DeepSeek V3, DeepGEMM on Blackwell": EQUAL_STATE,
    "NVFP4, experts, Marlin": EQUAL_STATE,
    "LoRA enabled": EQUAL_OUTPUTS,
}


@pytest.mark.parametrize("name", SAMPLE)
def test_it_loads_from_a_peer_and_equals_a_storage_load(name, tmp_path):
    result = cases.try_case(name, tmp_path / "model", in_engine=SAMPLE[name] == EQUAL_OUTPUTS)
    assert result.verdict == SAMPLE[name], result.why


def hide_from_discovery():
    from vllm.model_executor.models.llama import LlamaForCausalLM

    PlaceholderBuild.require_filled_by = lambda *args: None
    LlamaForCausalLM.process_weights_after_loading = lambda model: setattr(
        model, "workspace", torch.clone(model.model.norm.weight.data)
    )


def test_the_zoo_notices_state_that_a_pull_has_missed(tmp_path):
    cases.make("LlamaForCausalLM", folder := tmp_path / "model")
    with Trial(folder, {"before": hide_from_discovery}) as trial:
        assert trial.compare(in_engine=False) == (DIFFERENT, "1 values, such as model/0/workspace")


def test_the_published_table_has_every_row_and_no_difference():
    rows = dict(re.findall(r"^\| (.+?) \| (.+?) \|", (ROOT / "docs/models.md").read_text().partition("### ")[2], re.M))
    assert rows.keys() >= {*cases.ARCHITECTURES, *cases.VARIANTS} and DIFFERENT not in rows.values()
