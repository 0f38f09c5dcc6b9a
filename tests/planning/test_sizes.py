"""Each rank's bytes, with no engine. tests/engines compares them with real ranks."""

import json

import pytest
import torch
from safetensors.torch import save_file

import modelexpress as mx
from modelexpress.errors import SettingsError
from tests.support.processes import ROOT

CONFIG = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 4, "num_hidden_layers": 5}


def held(model, *flags, launcher="vllm"):
    return [rank.bytes for rank in mx.plan(launcher, [str(model), *flags]).ranks]


@pytest.fixture
def model(tmp_path):
    """It has two files, and 128 bytes in each layer. A sixth layer is for a draft model."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    files = {f"model.layers.{n}.mlp.up_proj.weight": f"model-{n % 2}.safetensors" for n in range(6)}
    for file in set(files.values()):
        save_file({name: torch.zeros(8, 8) for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


def test_the_headers_count_in_the_dtype_that_is_served(model):
    assert held(model) == [640] and held(model, "--dtype", "float32") == [1280] and held(model, "-q", "fp8") == [320]
    assert mx.plan("vllm", [str(model), "-q", "bitsandbytes"]).bytes_basis.endswith("before -q bitsandbytes")


def test_each_engine_gives_the_spare_layers_to_its_own_stages(model, monkeypatch):
    assert held(model, "-pp", "3") == [256, 256, 128]
    assert held(model, "--pp-size", "3", launcher="sglang") == [128, 256, 256]
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "4, 1")
    assert held(model, "-pp", "2") == [512, 128]
    with pytest.raises(SettingsError, match="must divide 5 layers among 3 stages"):
        held(model, "-pp", "3")


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1", b"\2\0\0\0\0\0\0\0[]"])
def test_with_a_file_missing_or_damaged_the_config_gives_an_estimate(model, content):
    (file := model / "model-1.safetensors").unlink()
    if content is not None:
        file.write_bytes(content)
    assert mx.plan("vllm", [str(model)]).bytes_basis == "estimated from config.json"
    assert held(model) == [2 * (5 * 7 * 64 + 2 * 32)]


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 16}, 5),
        ({"quant_algo": "NVFP4"}, 4.5),
    ],
)
def test_a_quantised_config(tmp_path, quantization, bits):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "quantization_config": quantization}))
    assert held(tmp_path) == [5 * 7 * 64 * bits / 8 + 2 * 2 * 32]


@pytest.mark.parametrize(
    "change",
    [{"hidden_size": "wide"}, {"vocab_size": None}, {"num_hidden_layers": None}, {"quantization_config": {"a": 1}}],
)
def test_a_config_that_lacks_a_size_gives_no_bytes_and_says_which(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **change}))
    assert held(tmp_path) == [None] and next(iter(change)) in mx.plan("vllm", [str(tmp_path)]).bytes_basis


def test_a_rank_with_one_more_expert_holds_that_much_more():
    first, second, third = held(ROOT / "tests/data/plan/moe", "-dp", "3", "-ep")
    assert second == third == first - 26 * 3 * 1408 * 2048 * 2
