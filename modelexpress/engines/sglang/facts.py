"""What a built SGLang model says about itself, beyond its tensors."""

from collections.abc import Iterator

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from torch import nn

from modelexpress.engines.models import platform_facts
from modelexpress.engines.sglang import private
from modelexpress.model.contents import Scope
from modelexpress.text import ranges

SCOPE = Scope(
    names="|".join(
        [
            r"\w*server_args",
            # Scratch space of the CUTLASS MoE kernels.
            r"expert_offsets|problem_sizes[12]|(a|b|out|a_scales|b_scales)_ptr",
            # The machinery of loading, part of which a model makes only when it first reads a checkpoint.
            r"weight_loader|load_weights|secondary_weights|routed_experts_weights_of_layer",
            *(entry.name for entry in private.NOT_WEIGHTS),
        ]
    ),
    packages=(
        *("sglang.srt.configs", "sglang.srt.distributed", "sglang.srt.runtime_context", "sglang.srt.server_args"),
        *("deep_ep", "flashinfer.comm", "mori", "nixl_ep"),
    ),
)


def model_facts(model: nn.Module, device: torch.device) -> dict[str, str]:
    facts = platform_facts(device, ["sglang-kernel", "flashinfer-python", "sgl-deep-gemm"])
    for name, layer, held in _expert_layers(model):
        facts[f"the expert map of {name}"] = f"{held}, slice {layer.moe_tp_rank}/{layer.moe_tp_size}"
    return facts


def experts_held(model: nn.Module) -> str:
    maps = list(dict.fromkeys(held for _, _, held in _expert_layers(model)))
    return " ".join(maps) if len(maps) <= 2 else "by-layer"


def _expert_layers(model: nn.Module) -> Iterator[tuple[str, FusedMoE, str]]:
    """Each with the routed experts that it holds, in the order of its slots."""
    placed = get_global_expert_location_metadata()
    for name, layer in model.named_modules():
        if isinstance(layer, FusedMoE):
            count = private.LOCAL_EXPERTS.of(layer)
            first = private.EXPERT_RANK.of(layer) * count
            slots = range(first, first + count)
            if placed and layer.uses_expert_location:
                slots = placed.physical_to_logical_map_cpu[layer.layer_id, slots.start : slots.stop].tolist()
            yield name, layer, ranges(slots)
