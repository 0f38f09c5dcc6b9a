"""A sample of `make zoo ARGS=--refit`, in which vLLM's back ends for GPUs post-process the weights on a CPU."""

import pytest

import tests.engines.vllm.preload  # noqa: F401  # isort: skip
from tests.zoo import cases
from tests.zoo.kernels import blackwell
from tests.zoo.refits import NEXT, REFUSED, STOPS, RefitTrial
from tests.zoo.trial import DIFFERENT, EQUAL_STATE

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.refit]


@pytest.mark.parametrize(
    "name",
    [
        "FP8, DeepSeek V3, FlashInfer TRT-LLM",  # It loads some scales twice, and its kernel derives others.
        "GPTQ, experts, Marlin",  # It drops its biases.
        "MiniMaxM2ForCausalLM",  # Its loaders have no names.
        pytest.param("FP8, experts, Triton", marks=pytest.mark.sweep),
        pytest.param("NVFP4, experts, CUTLASS", marks=pytest.mark.sweep),
        pytest.param("MXFP4, GPT-OSS, FlashInfer TRT-LLM", marks=pytest.mark.sweep),
    ],
)
def test_it_equals_a_storage_load_and_stays_where_graphs_read_it(name, tmp_path):
    result = cases.try_case(name, tmp_path / "model", in_engine=False, refit=True)
    assert result.verdict == EQUAL_STATE and "not shared" not in result.why, result.why


def trial(name, folder, **options):
    cases.make(name, folder)
    cases.make(name, folder / NEXT, seed=2)
    with RefitTrial(folder, cases.recipe_for(name).options | options) as refits:
        return refits.compare(in_engine=False)


def attend_as_flashinfer():
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    blackwell()
    CPUAttentionBackendImpl.__name__ = "FlashInferImpl"


def test_new_scales_of_the_kv_cache_are_not_served_by_a_kernel_that_keeps_the_old(tmp_path):
    verdict, _ = trial("FP8 KV scales, dense, CUTLASS", tmp_path / "model", before=attend_as_flashinfer)
    assert verdict == STOPS and "_scale_float has changed from" in (tmp_path / "model.log").read_text()


def test_sinks_that_the_cpus_attention_copies_are_refused(tmp_path):
    verdict, why = trial("GptOssForCausalLM", tmp_path / "model", before=None, dtype="float16")
    assert verdict == REFUSED and "keeps a copy of float16 sinks" in why


def keep_a_copy():
    from vllm.model_executor.models.llama import LlamaForCausalLM

    def load_weights(model, weights, load=LlamaForCausalLM.load_weights):
        loaded = load(model, weights)
        vars(model).setdefault("copy", model.model.norm.weight.data.clone())
        return loaded

    LlamaForCausalLM.load_weights = load_weights


@pytest.mark.sweep
def test_the_zoo_notices_a_stale_copy(tmp_path):
    result = trial("LlamaForCausalLM", tmp_path / "model", before=keep_a_copy)
    assert result == (DIFFERENT, "1 values, such as model/0/copy")
