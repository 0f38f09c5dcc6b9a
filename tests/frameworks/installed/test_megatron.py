"""Real Megatron-Core models. The tensors that arrive must make Transformers compute what Megatron computes."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from safetensors.torch import save_file

import modelexpress as mx
from modelexpress.frameworks.megatron import checkpoint_slices
from tests.support.processes import finish_all

pytestmark = pytest.mark.refit

VOCABULARY, PADDED, TOKENS = 100, 128, torch.tensor([[5, 17, 99, 3, 20, 41, 7, 8]])
MOE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 16, "moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}


def run_without_a_gpu():
    """Megatron names the current GPU for its scratch space and its random numbers, even with CPU initialisation."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = lambda: None
    tracker = tensor_parallel.get_cuda_rng_tracker()
    type(tracker).fork = lambda *args, **kwargs: contextlib.nullcontext()
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    moe_utils.te_general_gemm = None  # Without Transformer Engine, it leaves this name undefined.
    dispatcher = token_dispatcher.MoEAlltoAllTokenDispatcher

    def with_splits_as_lists(self, point, tokens_per_expert=None):
        self.input_splits, self.output_splits = (list(map(int, n)) for n in (self.input_splits, self.output_splits))
        return tokens_per_expert

    dispatcher._maybe_dtoh_and_synchronize = with_splits_as_lists


class Rank:
    def __init__(self, rank, size, store, options):
        run_without_a_gpu()
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
        sizes = {name: value for name, value in options.items() if name.endswith("parallel_size")}
        parallel_state.initialize_model_parallel(**sizes)
        shape = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
        style = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
        plain = {"add_bias_linear": False, "use_cpu_initialization": True, "pipeline_dtype": torch.float32}
        config = TransformerConfig(**shape, **style, **plain, qk_layernorm=True, layernorm_epsilon=1e-6, **options)
        self.model = GPTModel(
            config,
            get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
            PADDED,
            64,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            parallel_output=False,
            position_embedding_type="rope",
        ).eval()
        for number, (name, parameter) in enumerate(self.model.named_parameters()):
            is_split = ".experts." in name or getattr(parameter, "tensor_model_parallel", False)
            differs = sizes.keys() != {"expert_model_parallel_size"} if ".experts." not in name else True
            seed = number + 1000 * rank * (differs and (is_split or "pipeline_model_parallel_size" in sizes))
            parameter.data.normal_(float("norm" in name), 0.2, generator=torch.Generator().manual_seed(seed))
        self.trainer = mx.Trainer("run")

    def publish(self):
        self.trainer.publish(1, checkpoint_slices(self.model, VOCABULARY))

    @torch.no_grad()
    def compute(self, hidden=None):
        self.model.set_input_tensor(hidden)
        causal = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
        return self.model(TOKENS, torch.arange(8)[None], causal).clone()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tensor_model_parallel_size": 2, "num_query_groups": 2}, id="tp2"),
        pytest.param({"tensor_model_parallel_size": 2, "num_query_groups": 1}, id="tp2-one-key-head"),
        pytest.param({"pipeline_model_parallel_size": 2, "num_query_groups": 2}, id="pp2"),
        pytest.param({"expert_model_parallel_size": 2, "num_query_groups": 2, **MOE}, id="ep2"),
    ],
)
def test_its_shards_are_the_checkpoints_tensors(options, spawn, rollout, tmp_path):
    ranks = [spawn(Rank, rank, 2, tmp_path / "store", options) for rank in range(2)]
    finish_all([rank.begin("publish") for rank in ranks])
    (reader := rollout(lambda name, tensor: tensor)).update(1)
    if "pipeline_model_parallel_size" in options:
        expected = ranks[1].compute(ranks[0].compute())
    else:
        expected = finish_all([rank.begin("compute") for rank in ranks])[0]

    shape = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 8,
    }
    shape |= {"vocab_size": VOCABULARY, "num_key_value_heads": options["num_query_groups"]}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
    is_moe = "num_moe_experts" in options
    config = transformers.Qwen3MoeConfig(**shape, **experts) if is_moe else transformers.Qwen3Config(**shape)
    config.save_pretrained(tmp_path / "model")
    save_file(reader.model, tmp_path / "model/model.safetensors")
    model, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(found.values())
    torch.testing.assert_close(model(TOKENS).logits, expected[..., :VOCABULARY], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("option", ["layernorm_zero_centered_gamma", "attention_output_gate", "fp8_param", "fp4_param"])
def test_an_option_that_changes_the_stored_values_is_refused(option):
    model = torch.nn.Module()
    model.config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    # Megatron's constructor would ask for Transformer Engine, so the option is set afterwards.
    assert getattr(model.config, option) is False
    setattr(model.config, option, True)
    with pytest.raises(mx.RefitError, match=f"a model with {option} needs an export"):
        next(checkpoint_slices(model, VOCABULARY))
