"""What a built vLLM model says about itself, beyond its tensors."""

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from modelexpress.engines.models import platform_facts
from modelexpress.engines.vllm import private
from modelexpress.model.contents import Scope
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


def model_facts(model: nn.Module, device: torch.device) -> dict[str, str]:
    facts = platform_facts(device, ["flashinfer-python", "deep-gemm", "zentorch"])
    for name, layer in _expert_layers(model):
        parallel = layer.moe_config.moe_parallel_config
        facts[f"the expert map of {name}"] = f"{ranges(_held(layer))}, slice {parallel.tp_rank}/{parallel.tp_size}"
    return facts


def experts_held(model: nn.Module) -> str:
    return " ".join(dict.fromkeys(ranges(_held(layer)) for _, layer in _expert_layers(model)))


def _expert_layers(model: nn.Module) -> list[tuple[str, RoutedExperts]]:
    return [(name, module) for name, module in model.named_modules() if isinstance(module, RoutedExperts)]


def _held(layer: RoutedExperts) -> list[int]:
    """Global expert numbers, in the order of the layer's slots."""
    slots = layer.expert_map_manager.expert_map
    if slots is None:
        return list(range(layer.global_num_experts))
    return [expert for slot, expert in sorted((s, e) for e, s in enumerate(slots.tolist())) if slot >= 0]
