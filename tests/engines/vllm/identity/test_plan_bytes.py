"""The bytes that `plan` gives for each rank, against what real vLLM ranks and transformers' models hold."""

import pytest
import torch
import transformers

import modelexpress as mx
from modelexpress.engines.process import process
from tests.engines.vllm.checkpoints import make, without_weights
from tests.engines.vllm.refit.test_refit import supply_fp8_kernel

pytestmark = pytest.mark.vllm

EP = {"enable_expert_parallel": True}
SWEEP = pytest.mark.sweep


def shared_bytes(rank):
    """What a reader would pull from this rank, less the rotary tables, which grow with the context length."""
    (share,) = process._shares
    weights = share.shard.weights
    return weights.pieces.nbytes - sum(table.nbytes for name, table in weights.derived.items() if "cos_sin" in name)


@pytest.mark.generates
@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        ("tied", {"num_hidden_layers": 3}, {"pipeline_parallel_size": 2}),
        ("moe", {"num_key_value_heads": 1}, {"tensor_parallel_size": 2, **EP}),
        ("fp8", {}, {}),
        pytest.param("moe", {}, {"data_parallel_size": 2}, marks=SWEEP),
        pytest.param("moe", {}, {"pipeline_parallel_size": 2}, marks=SWEEP),
        pytest.param("mla", {}, {"tensor_parallel_size": 2}, marks=SWEEP),
        pytest.param("mla", {}, {"data_parallel_size": 2, **EP}, marks=SWEEP),
        pytest.param("dense", {}, {"quantization": "fp8"}, marks=SWEEP),
        pytest.param("dense", {}, {"dtype": "float32"}, marks=SWEEP),
        pytest.param("int8", {}, {"tensor_parallel_size": 2}, marks=SWEEP),
        pytest.param("gpt-oss", {}, {}, marks=SWEEP),
    ],
    ids=str,
)
def test_each_real_rank_holds_what_the_plan_says(kind, sizes, options, registry, start, tmp_path):
    model = make(kind, tmp_path / kind, **sizes)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    held = start(model, before=supply_fp8_kernel, **options).run(shared_bytes)
    for folder, basis in [(model, "headers"), (without_weights(model, tmp_path / "bare"), "config.json")]:
        plan = mx.plan("vllm", [str(folder), *flags])
        assert plan.bytes_basis.endswith(basis)
        # vLLM's Qwen3-MoE builds its embeddings and its head on every stage, and the plan counts each on one.
        unused = 256 * 256 * 2 if kind == "moe" and plan.pp > 1 else 0
        # The CPU's int8 kernel derives more numbers for each channel, which shows in so narrow a model.
        tolerance = 0.04 if kind == "int8" else 0.0005 if basis == "headers" else 0.005
        assert [rank.bytes + unused for rank in plan.ranks] == pytest.approx(held, rel=tolerance)


@pytest.mark.parametrize(
    "family", ["Llama", "Qwen2Moe", "Qwen3Moe", "Mixtral", "DeepseekV3", "Glm4Moe", "GptOss", "Llama4Text", "Gemma2"]
)
def test_the_estimate_for_a_model_of_full_size(family, tmp_path):
    (config := getattr(transformers, f"{family}Config")()).save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert mx.plan("vllm", [str(tmp_path)]).ranks[0].bytes == pytest.approx(2 * parameters, rel=0.002)
