"""Recipes for weight formats and engine features, on a dense model and on one with experts."""

import re

import torch

from tests.zoo.kernels import blackwell, hopper
from tests.zoo.offload import pretend_to_offload
from tests.zoo.recipe import Recipe
from tests.zoo.recipes import like

FP8, GROUP = torch.float8_e4m3fn, 128
DENSE, MOE, MLA, OSS = (
    like(f"{name}ForCausalLM", architectures=[f"{name}ForCausalLM"])
    for name in ("Llama", "Qwen3Moe", "DeepseekV3", "GptOss")
)
NOT_QUANTISED = ["lm_head", "re:.*mlp.gate$"]
FP8_METHOD = {"quant_method": "fp8", "modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in range(4)]}


def scales(*shape, dtype=torch.float32):
    return ((1 + torch.rand(shape)) / 200).to(dtype)


def bits(*shape, dtype=torch.int32):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def stored_as(parts, **quantization):
    """`parts` is given a matrix's rows and columns, and returns the random tensors that stand for it."""

    def edit(tensors, config):
        for name in [name for name in tensors if re.search(r"_proj\w*\.weight$", name)]:
            made = parts(*tensors.pop(name).shape)
            tensors.update({name.removesuffix("weight") + part: tensor for part, tensor in made.items()})
        config["quantization_config"] = quantization

    return Recipe(edit=edit)


def fp8(rows, columns):
    return {"weight": (torch.randn(rows, columns) * 4).to(FP8), "weight_scale": scales(), "input_scale": scales() * 10}


def block_fp8(rows, columns):
    return {"weight": fp8(rows, columns)["weight"], "weight_scale_inv": scales(-(-rows // 128), -(-columns // 128))}


def channel_fp8(rows, columns):
    return {"weight": fp8(rows, columns)["weight"], "weight_scale": scales(rows, 1)}


def gptq(rows, columns):
    zeros = torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32)
    groups = {"g_idx": torch.arange(columns, dtype=torch.int32) // GROUP, "qzeros": zeros}
    return {"qweight": bits(columns // 8, rows), "scales": scales(columns // GROUP, rows, dtype=torch.half), **groups}


def awq(rows, columns):
    zeros = bits(columns // GROUP, rows // 8)
    return {
        "qweight": bits(columns, rows // 8),
        "scales": scales(columns // GROUP, rows, dtype=torch.half),
        "qzeros": zeros,
    }


def int8(rows, columns):
    return {"weight": bits(rows, columns, dtype=torch.int8), "weight_scale": scales(rows, 1) / 10}


def int4(rows, columns):
    sizes = {
        "weight_scale": scales(rows, columns // GROUP, dtype=torch.bfloat16),
        "weight_shape": torch.tensor([rows, columns]),
    }
    return {"weight_packed": bits(rows, columns // 8), **sizes}


def nvfp4(rows, columns):
    blocks = {
        "weight": bits(rows, columns // 2, dtype=torch.uint8),
        "weight_scale": (1 + torch.rand(rows, columns // 16)).to(FP8),
    }
    return {**blocks, "weight_scale_2": scales(), "input_scale": scales()}


def compressed(parts, format, weights, activations=None):
    scheme = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}, "input_activations": activations}
    groups = {"config_groups": {"group_0": scheme}, "ignore": NOT_QUANTISED}
    return stored_as(parts, quant_method="compressed-tensors", format=format, **groups)


def mxfp4(tensors, config):
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = bits(experts, rows, columns // 32, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 122, (experts, rows, columns // 32), dtype=torch.uint8)
    config["quantization_config"] = {"quant_method": "mxfp4"}


def with_kv_scales(tensors, config):
    FORMATS["FP8"].edit(tensors, config)
    for layer in range(config["num_hidden_layers"]):
        tensors.update({f"model.layers.{layer}.self_attn.{name}_scale": scales() * 10 for name in "kv"})


def with_rotations(tensors, config):
    """As QuIP and SpinQuant store a model. Layers of one width share a matrix, which post-processing scales once."""
    rotation = torch.randn(64, 64).sign().bfloat16()
    FORMATS["compressed-tensors W4A16"].edit(tensors, config)
    for layer in range(config["num_hidden_layers"]):
        tensors[f"model.layers.{layer}.mlp.down_proj.r_input.weight"] = rotation.clone()
    scheme = {
        "type": "random-hadamard",
        "head_dim": 64,
        "apply": [{"targets": ["re:.*down_proj"], "location": "input"}],
    }
    config["quantization_config"] = config["quantization_config"] | {
        "transform_config": {"config_groups": {"r": scheme}}
    }


INT8, FLOAT8 = ({"num_bits": 8, "type": kind} for kind in ("int", "float"))
FORMATS = {
    "FP8": stored_as(fp8, **FP8_METHOD, activation_scheme="static"),
    "Block FP8": stored_as(block_fp8, **FP8_METHOD, activation_scheme="dynamic", weight_block_size=[128, 128]),
    "FP8 quantised while loading": Recipe(options={"quantization": "fp8_per_tensor"}),
    "GPTQ": stored_as(gptq, quant_method="gptq", bits=4, group_size=GROUP, desc_act=False, sym=True),
    "AWQ": stored_as(awq, quant_method="awq", bits=4, group_size=GROUP, zero_point=True, version="gemm"),
    "compressed-tensors W8A8": compressed(
        int8, "int-quantized", INT8 | {"strategy": "channel"}, INT8 | {"strategy": "token", "dynamic": True}
    ),
    "compressed-tensors W4A16": compressed(
        int4, "pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    ),
    "compressed-tensors FP8": compressed(
        channel_fp8,
        "float-quantized",
        FLOAT8 | {"strategy": "channel"},
        FLOAT8 | {"strategy": "token", "dynamic": True},
    ),
    "NVFP4": stored_as(
        nvfp4, quant_method="modelopt", quant_algo="NVFP4", group_size=16, ignore=["lm_head", "*mlp.gate"]
    ),
    "compressed-tensors with rotations": Recipe(edit=with_rotations),
    "MXFP4": Recipe(edit=mxfp4),
    "FP8 KV scales": Recipe(edit=with_kv_scales, options={"kv_cache_dtype": "fp8"}),
}
MODELS = {"dense": DENSE, "experts": MOE, "DeepSeek V3": MLA, "GPT-OSS": OSS}


def on(gpu, **back_ends):
    options = {f"{layers}_backend": name for layers, name in back_ends.items()}
    return Recipe(stand_in=gpu, options=options, state_only=True)


# vLLM refuses a back end that it cannot use. Dense layers get the GPU's default if the back end has no kernel for them.
BACK_ENDS = {
    "CPU": Recipe(),
    "Triton": on(hopper, moe="triton", linear="triton"),
    "CUTLASS": on(blackwell, moe="cutlass", linear="cutlass"),
    "DeepGEMM on Hopper": on(hopper, moe="deep_gemm", linear="deep_gemm"),
    "DeepGEMM on Blackwell": on(blackwell, moe="deep_gemm", linear="deep_gemm"),
    "Marlin": on(hopper, moe="marlin", linear="marlin"),
    "Machete": on(hopper, linear="machete"),
    "FlashInfer CUTLASS": on(blackwell, moe="flashinfer_cutlass", linear="flashinfer_cutlass"),
    "FlashInfer CuTe DSL": on(blackwell, moe="flashinfer_cutedsl", linear="flashinfer_cutedsl"),
    "FlashInfer TRT-LLM": on(blackwell, moe="flashinfer_trtllm", linear="flashinfer_trtllm"),
}
# A model with experts has dense layers too, in its attention.
ROWS = {
    ("FP8", "dense"): ["CUTLASS"],
    ("FP8", "experts"): ["Triton", "Marlin", "FlashInfer CUTLASS"],
    ("FP8", "DeepSeek V3"): ["FlashInfer TRT-LLM"],
    ("FP8 quantised while loading", "dense"): ["CUTLASS"],
    ("FP8 quantised while loading", "experts"): ["Triton"],
    ("FP8 KV scales", "dense"): ["CUTLASS"],
    ("Block FP8", "dense"): ["CUTLASS"],
    ("Block FP8", "experts"): ["Triton", "DeepGEMM on Hopper", "Marlin"],
    ("Block FP8", "DeepSeek V3"): ["Triton", "DeepGEMM on Blackwell", "FlashInfer TRT-LLM"],
    ("MXFP4", "GPT-OSS"): ["Marlin", "FlashInfer TRT-LLM"],
    ("NVFP4", "dense"): ["CUTLASS"],
    ("NVFP4", "experts"): ["CUTLASS", "Marlin", "FlashInfer CUTLASS", "FlashInfer CuTe DSL", "FlashInfer TRT-LLM"],
    ("GPTQ", "dense"): ["CPU", "Machete"],
    ("GPTQ", "experts"): ["Marlin"],
    ("AWQ", "dense"): ["CPU"],
    ("AWQ", "experts"): ["Marlin"],
    ("compressed-tensors FP8", "experts"): ["CUTLASS"],
    ("compressed-tensors W8A8", "dense"): ["CPU"],
    ("compressed-tensors W8A8", "experts"): ["Triton"],
    ("compressed-tensors W4A16", "dense"): ["CPU"],
    ("compressed-tensors W4A16", "experts"): ["Marlin"],
    ("compressed-tensors with rotations", "dense"): ["Marlin"],
}
VARIANTS = {
    **{
        f"{name}, {model}, {back_end}".removesuffix(", CPU"): MODELS[model] | FORMATS[name] | BACK_ENDS[back_end]
        for (name, model), back_ends in ROWS.items()
        for back_end in back_ends
    },
    "LoRA enabled": DENSE | Recipe(options={"enable_lora": True}),
    "CPU offload": MOE | Recipe(options={"cpu_offload_gb": 0.002}, stand_in=pretend_to_offload),
    "CPU offload, prefetched": MOE
    | Recipe(options={"offload_group_size": 1, "offload_params": {"experts"}}, stand_in=pretend_to_offload),
}
