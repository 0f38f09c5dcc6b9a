"""A checkpoint's tensors and their sizes, from its safetensors headers or estimated from its config."""

import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

_LONGEST_HEADER = 100_000_000
_FLOATS = ("F64", "F32", "F16", "BF16")


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    fixed_bytes: float | None = None  # None if the engine casts it to the dtype that it serves in.


def from_headers(folder: Path) -> list[Tensor]:
    """Empty unless every file is there and readable."""
    try:
        index = folder / "model.safetensors.index.json"
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        return [tensor for name in files for tensor in _header(folder / name)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _header(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > _LONGEST_HEADER:
            raise ValueError(f"{path} is not a safetensors file")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        is_cast = entry["dtype"] in _FLOATS and "scale" not in name
        yield Tensor(name, tuple(map(int, entry["shape"])), None if is_cast else end - start)


def stated(config: Mapping[str, Any], *keys: str, default: int | None = None) -> int:
    """The first of these sizes that the config states. With none and no default, raises KeyError."""
    found = next((config[key] for key in keys if re.fullmatch(r"[1-9][0-9]{0,8}", str(config.get(key)))), default)
    if found is None:
        raise KeyError(keys[0])
    return int(found)


def from_config(config: Mapping[str, Any], experts: int, quantization: object) -> list[Tensor]:
    """The matrices of a decoder with gated MLPs. Raises KeyError, with its name, for a size that is not stated."""

    size = functools.partial(stated, config)

    def matrix(name: str, *shape: int) -> Tensor:
        is_quantised = bits and (".experts." in name or config.get("model_type") != "gpt_oss")
        return Tensor(name, shape, math.prod(shape) * bits / 8 if is_quantised else None)

    hidden, heads, bits = size("hidden_size"), size("num_attention_heads"), _bits(quantization)
    if latent := size("kv_lora_rank", default=0):
        plain, rotary, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
        query = size("q_lora_rank", default=0)
        attention = {
            "q_a_proj": (query, hidden),
            "q_b_proj": (heads * (plain + rotary), query or hidden),
            "kv_a_proj": (latent + rotary, hidden),
            "kv_b_proj": (heads * (plain + value), latent),
            "o_proj": (hidden, heads * value),
        }
    else:
        width = size("head_dim", default=hidden // heads)
        queries, keys = (heads * width, hidden), (size("num_key_value_heads", default=heads) * width, hidden)
        attention = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}

    tensors = [Tensor(name, (size("vocab_size"), hidden)) for name in ("embed_tokens.weight", "lm_head.weight")]
    step = size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
    for index in range(size("num_hidden_layers")):
        layer = f"layers.{index}"
        tensors += [matrix(f"{layer}.self_attn.{name}.weight", *shape) for name, shape in attention.items()]
        if not experts or index < size("first_k_dense_replace", default=0) or (index + 1) % step:
            tensors.append(matrix(f"{layer}.mlp.weight", 3, size("intermediate_size_mlp", "intermediate_size"), hidden))
            continue
        inner = size("moe_intermediate_size", "intermediate_size")
        shared = size("n_shared_experts", "num_shared_experts", default=config.get("model_type") == "llama4_text")
        tensors += [
            Tensor(f"{layer}.mlp.gate.weight", (experts, hidden)),
            matrix(f"{layer}.mlp.experts.weight", experts, 3, inner, hidden),
            matrix(
                f"{layer}.mlp.shared_experts.weight",
                3,
                size("shared_expert_intermediate_size", default=shared * inner),
                hidden,
            ),
        ]
    return tensors


def _bits(quantization: object) -> float:
    """For each weight of a linear layer, with its share of the scales. It is 0 if the checkpoint is not quantised."""
    if not quantization:
        return 0
    # Each quantiser nests these fields in its own way.
    text = json.dumps(quantization).lower()
    if width := re.search(r'"(?:bits|w_bit)": (\d+)|"weights": {[^}]*"num_bits": (\d+)', text):
        group = re.search(r'"group_size": ([1-9]\d*)', text)
        scale_bits = 8 if "nvfp4" in text else 16
        return int(width[1] or width[2]) + (scale_bits / int(group[1]) if group else 0)
    for name, bits in (("nvfp4", 4.5), ("mxfp4", 4.25), ("fp8", 8)):
        if name in text:
            return bits
    raise KeyError("the number of bits in quantization_config")
