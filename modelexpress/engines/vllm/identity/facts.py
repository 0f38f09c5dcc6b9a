"""What a built vLLM model says about itself, beyond its tensors."""

import contextlib

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from modelexpress.engines.load.models import platform_facts
from modelexpress.engines.vllm import private
from modelexpress.model.contents import Scope
from modelexpress.parts.division import ExpertLayer
from modelexpress.text import ranges

SCOPE = Scope(
    names="|".join(
        [
            # Scratch space, sized by serving limits.
            r"candidate_block_buffer|pool_buffer|valid_counts|decode_requests|cache_lens",
            r"deepstack_input_embeds|per_layer_embeddings|per_layer_inputs|sparse_(bt|ctx)_buffer|hidden_states",
            r"topk_indices_buffer|positions|max_(num_\w+|capture_size|tokens\w*|model_len|batch\w*)",
            # The machinery of loading, compiling and decode context parallelism.
            r"weight_loader|load_weights|secondary_weights|_?compiled\w*|dcp_manager",
            *(entry.name for entry in private.NOT_WEIGHTS),
        ]
    ),
    packages=(
        *("vllm.compilation", "vllm.config", "vllm.distributed", "vllm.tokenizers", "vllm.v1.worker"),
        "vllm.model_executor.offloader",
        *("deep_ep", "flashinfer.comm", "mori", "nixl_ep"),
    ),
)


# These say how tokens reach the experts, how many a rank has or how long its load took, and not what its bytes mean.
PER_RANK = (
    r"\.(prepare_finalize|moe_parallel_config)\b|\.impl\.is_dp_ep$|\.online_quantization_time$|\.fused_experts\."
    r"(num_dispatchers|use_dp|[te]p_(rank|size)|local_expert_offset|((global|local)_num|num|num_local)_experts)$"
)


def library_facts(device: torch.device) -> dict[str, str]:
    return platform_facts(device, ["flashinfer-python", "deep-gemm", "zentorch"])


def expert_maps(model: nn.Module) -> dict[str, str]:
    facts = {}
    for name, layer in _expert_layers(model):
        parallel = layer.moe_config.moe_parallel_config
        facts[f"the expert map of {name}"] = f"{ranges(_held(layer))}, slice {parallel.tp_rank}/{parallel.tp_size}"
    return facts


def experts_held(model: nn.Module) -> str:
    return " ".join(dict.fromkeys(ranges(_held(layer)) for _, layer in _expert_layers(model)))


def expert_layers(model: nn.Module) -> list[ExpertLayer]:
    layers = []
    for name, layer in _expert_layers(model):
        count, slots = layer.moe_config.num_logical_experts, layer.global_num_experts
        # Redundant slots start as copies of the first experts. Any slots after those hold shared experts.
        held = [slot % count if slot < slots else count + slot - slots for slot in _held(layer)]
        layers.append(ExpertLayer(name, held, count, _movable(layer, len(held))))
    return layers


def _movable(layer: RoutedExperts, slots: int) -> list[torch.Tensor]:
    with contextlib.suppress(AssertionError, RuntimeError):  # That is how vLLM says that a tensor has no plain rows.
        if layer.quant_method.supports_eplb and layer.local_num_experts == slots:
            return list(layer.get_expert_weights())
    return []


def _expert_layers(model: nn.Module) -> list[tuple[str, RoutedExperts]]:
    return [(name, module) for name, module in model.named_modules() if isinstance(module, RoutedExperts)]


def _held(layer: RoutedExperts) -> list[int]:
    """Global expert numbers, in the order of the layer's slots."""
    slots = layer.expert_map_manager.expert_map
    if slots is None:
        return list(range(layer.global_num_experts))
    return [expert for slot, expert in sorted((s, e) for e, s in enumerate(slots.tolist())) if slot >= 0]
