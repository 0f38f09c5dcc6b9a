"""Tiny checkpoints of real architectures, made from a seed."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from examples.tiny_moe import add_byte_tokenizer
from modelexpress.identity.checkpoint.seal import write_seal

EXPERTS = 8
COMMON = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
MOE = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64, "q_lora_rank": None}
GROUPED = {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "n_group": 2, "topk_group": 1}
ROUTING = {"moe_layer_freq": 1, "scoring_func": "softmax", "topk_method": "greedy"}
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}}
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}


def quantise(tensors, config):
    """W8A8 with a scale for each channel, in the compressed-tensors format."""
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].float().abs().amax(dim=1, keepdim=True) / 127
        tensors[name], tensors[f"{name}_scale"] = (tensors[name] / scale).round().to(torch.int8), scale
    scheme = {
        "targets": ["Linear"],
        "weights": {**INT8, "strategy": "channel", "dynamic": False},
        "input_activations": {**INT8, "strategy": "token", "dynamic": True},
    }
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head"],
    }


def quantise_to_fp8(tensors, config):
    """With one scale for each tensor, so vLLM quantises again those that it fuses."""
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].float().abs().max() / 448
        tensors[name], tensors[f"{name}_scale"] = (tensors[name] / scale).to(torch.float8_e4m3fn), scale
        tensors[name.replace(".weight", ".input_scale")] = (1 + torch.rand(())) / 20
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}


def claim_tied(tensors, config):
    config["tie_word_embeddings"] = True


def store_tied_head_twice(tensors, config):
    claim_tied(tensors, config)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


def as_eagle_draft(tensors, config):
    for name in list(tensors):
        tensor = tensors.pop(name)
        if name not in ("model.norm.weight", "lm_head.weight", "model.layers.0.input_layernorm.weight"):
            tensors[name.removeprefix("model.")] = tensor
    tensors["fc.weight"] = (torch.randn(256, 512) / 10).bfloat16()


KINDS = {
    "eagle": ("LlamaConfig", {"num_hidden_layers": 1}, as_eagle_draft),
    "dense": ("LlamaConfig", {}, None),  # Its head is untied.
    "tied": ("LlamaConfig", {"tie_word_embeddings": True}, None),
    "falsely-tied": ("LlamaConfig", {}, claim_tied),
    "stored-twice": ("LlamaConfig", {}, store_tied_head_twice),
    "int8": ("LlamaConfig", {}, quantise),
    "fp8": ("LlamaConfig", {}, quantise_to_fp8),
    "moe": ("Qwen3MoeConfig", {**MOE, "head_dim": 64, "num_experts": EXPERTS}, None),
    # With the fields of DeepSeek's own configs that SGLang reads, and the only RoPE that it has for MLA on a CPU.
    "mla-yarn": ("DeepseekV2Config", {**MOE, **MLA, **GROUPED, **YARN, **ROUTING, "first_k_dense_replace": 1}, None),
    "gpt-oss": ("GptOssConfig", {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2}, None),
    "mla": ("DeepseekV2Config", {**MOE, **MLA, **GROUPED, "first_k_dense_replace": 1}, None),
}


def make(kind, folder, seed=1, **sizes):
    config_class, options, edit = KINDS[kind]
    torch.manual_seed(seed)
    config = getattr(transformers, config_class)(**{**COMMON, **options, **sizes})
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if edit:
        tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        edit(tensors, config)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
    add_byte_tokenizer(folder)
    return folder


def sealed_and_weightless(checkpoint, parent):
    """A sealed copy, and one with only its config, tokenizer and seal."""
    full = shutil.copytree(checkpoint, parent / "full" / checkpoint.name)
    write_seal(full)
    return full, without_weights(full, parent / "bare")


def without_weights(folder, parent):
    return shutil.copytree(folder, parent / folder.name, ignore=shutil.ignore_patterns("*.safetensors"))
