"""Publishes a Megatron-Core GPT model from the shards that each rank has, with no gathering.

The model's own distributed checkpoint says where each shard lies: its layer, its expert and its rows or columns.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from torch import nn

from modelexpress.errors import RefitError
from modelexpress.refit import fused
from modelexpress.refit.slices import Slice

_KEY = re.compile(r"(?P<in_layer>decoder\.layers\.(?:(?P<layer>\d+)\.)?)?(?P<rest>.*)")
_EXPERTS = "mlp.experts.experts."
# Transformer Engine keeps a norm inside the linear layer that follows it.
_IN_A_LAYER = {
    r"input_layernorm\.|self_attention\.linear_qkv\.layer_norm_": "input_layernorm.",
    r"pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_": "post_attention_layernorm.",
    r"self_attention\.linear_q_up_proj\.layer_norm_": "self_attn.q_a_layernorm.",
    r"self_attention\.(kv_layernorm\.|linear_kv_up_proj\.layer_norm_)": "self_attn.kv_a_layernorm.",
    r"self_attention\.([qk])_layernorm\.": r"self_attn.\1_norm.",
    r"self_attention\.linear_qkv\.": "self_attn.QKV.",
    r"self_attention\.linear_proj\.": "self_attn.o_proj.",
    r"self_attention\.linear_q_proj\.": "self_attn.q_proj.",
    r"self_attention\.linear_q_down_proj\.": "self_attn.q_a_proj.",
    r"self_attention\.linear_kv_down_proj\.": "self_attn.kv_a_proj_with_mqa.",
    r"self_attention\.linear_(q|kv)_up_proj\.": r"self_attn.\1_b_proj.",
    r"mlp\.router\.expert_bias": "mlp.gate.e_score_correction_bias",
    r"mlp\.router\.": "mlp.gate.",
    r"mlp\.shared_experts\.gate_weight": "mlp.shared_expert_gate.weight",
    r"mlp\.(experts\.\d+\.|shared_experts\.|)linear_fc1\.": r"mlp.\1GATE_UP.",
    r"mlp\.(experts\.\d+\.|shared_experts\.|)linear_fc2\.": r"mlp.\1down_proj.",
}
_OUTSIDE = {
    r"embedding\.word_embeddings\.": "model.embed_tokens.",
    r"decoder\.final_layernorm\.": "model.norm.",
    r"output_layer\.": "lm_head.",
}
# Their checkpoints hold other values, or other rows, than Megatron does. Older releases lack some of these options.
_REFUSED = ("layernorm_zero_centered_gamma", "attention_output_gate", "fp8_param", "fp4_param")


def checkpoint_slices(
    model: nn.Module | Sequence[nn.Module], vocab_size: int, names: Mapping[str, str] = {}
) -> Iterator[tuple[str, Slice]]:
    """For `Trainer.publish`. `vocab_size` is the checkpoint's, without Megatron's padding. `names` maps patterns
    to what takes their place in our names, for a checkpoint that is not named as Llama, Qwen and DeepSeek are."""
    for chunk in [model] if isinstance(model, nn.Module) else model:
        inner: Any = chunk
        while hasattr(inner, "module"):
            # Until its next forward pass, such a rank has the new values of only its own part of each buffer.
            if hasattr(inner, "ddp_config") and inner.ddp_config.overlap_param_gather:
                inner.start_param_sync(force_sync=True)
            inner = inner.module
        config = inner.config
        if refused := [option for option in _REFUSED if getattr(config, option, False)]:
            raise RefitError(f"a model with {refused[0]} needs an export that converts its values")
        for shard in _shards(inner.sharded_state_dict()):
            for name, part in _named(shard, config):
                for whole_name, piece in _unfused(name, part, config, vocab_size):
                    for pattern, replacement in names.items():
                        whole_name = re.sub(pattern, replacement, whole_name)
                    yield whole_name, piece


def _shards(state: Any) -> Iterator[Any]:
    """Of ranks that hold the same shard, Megatron calls one the main replica."""
    if isinstance(state, ShardedTensorFactory):
        yield from _shards(state.build())
    elif isinstance(state, dict | list):
        for value in state.values() if isinstance(state, dict) else state:
            yield from _shards(value)
    elif isinstance(state, ShardedTensor) and is_main_replica(state.replica_id):
        yield state


def _named(shard: Any, config: Any) -> Iterator[tuple[str, Slice]]:
    """Layers that are all alike, and experts, are the first axes of one tensor."""
    key: Any = _KEY.fullmatch(shard.key)
    has_experts = key["rest"].startswith(_EXPERTS)
    axes = bool(key["in_layer"] and not key["layer"]) + has_experts
    tensor = shard.data.detach()[(None,) * shard.prepend_axis_num]
    for _ in range(axes - has_experts):
        tensor = tensor.squeeze(0)
    layer = key["layer"] or shard.global_offset[0]
    for number, each in enumerate(tensor if has_experts else [tensor], shard.global_offset[axes - 1]):
        rest = key["rest"].replace(_EXPERTS, f"mlp.experts.{number}.")
        name = f"model.layers.{layer}.{_renamed(rest, _IN_A_LAYER)}" if key["in_layer"] else _renamed(rest, _OUTSIDE)
        if config.multi_latent_attention:
            name = name.replace(".q_norm.", ".q_a_layernorm.")
        if config.moe_shared_expert_gate:
            name = name.replace(".shared_experts.", ".shared_expert.")
        yield name, Slice(each, shard.global_offset[axes:], shard.global_shape[axes:])


def _renamed(name: str, table: Mapping[str, str]) -> str:
    """An unknown name stays, for `names` to change. Otherwise the engine refuses it."""
    return next((re.sub(f"^(?:{old})", new, name) for old, new in table.items() if re.match(old, name)), name)


def _unfused(name: str, part: Slice, config: Any, vocab_size: int) -> Iterator[tuple[str, Slice]]:
    rows = part.shape[0]
    if "QKV" in name:
        names = [name.replace("QKV", f"{letter}_proj") for letter in "qkv"]
        bands = fused.interleaved_qkv(names, config.num_attention_heads, config.num_query_groups, config.kv_channels)
    elif "GATE_UP" in name:
        halves = ("gate_proj", "up_proj") if config.gated_linear_unit else ("up_proj",)
        bands = fused.stacked([name.replace("GATE_UP", half) for half in halves], rows)
    elif name.startswith(("model.embed_tokens.", "lm_head.")):
        bands = fused.padded(name, rows, vocab_size)
    else:
        bands = fused.stacked([name], rows)
    return fused.split(part, bands)
