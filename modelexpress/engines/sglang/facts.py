"""What a built SGLang model says about itself, beyond its tensors."""

from collections.abc import Iterator, Sequence

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from torch import nn

from modelexpress.engines.load.models import platform_facts
from modelexpress.engines.sglang import private
from modelexpress.model.contents import Scope
from modelexpress.parts.division import ExpertLayer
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


# In a layer of experts, these say how tokens reach the experts and how many there are, and not what their bytes mean.
PER_RANK = r"\.(dispatcher)\b"


def library_facts(device: torch.device) -> dict[str, str]:
    return platform_facts(device, ["sglang-kernel", "flashinfer-python", "sgl-deep-gemm"])


def expert_maps(model: nn.Module) -> dict[str, str]:
    return {
        f"the expert map of {name}": f"{ranges(held)}, slice {layer.moe_tp_rank}/{layer.moe_tp_size}"
        for name, layer, held in _expert_layers(model)
    }


def expert_layers(model: nn.Module) -> list[ExpertLayer]:
    placed, layers = get_global_expert_location_metadata(), []
    for name, layer, held in _expert_layers(model):
        count = placed.num_logical_experts if placed else layer.num_experts - layer.num_fused_shared_experts
        # Any slots after the routed ones hold shared experts.
        slots = [*held, *range(count, count + layer.num_local_experts - len(held))]
        # A model that supports EPLB has this method, on the block around its experts.
        block = model.get_submodule(name.rpartition(".")[0])
        rows = block.get_moe_weights() if hasattr(block, "get_moe_weights") else []  # type: ignore[operator]
        # It leaves out the rows of shared experts, which never move.
        whole = {parameter.data_ptr(): parameter.data for parameter in layer.parameters() if parameter.numel()}
        rows = [whole.get(row.data_ptr(), row) for row in rows if row.numel()]
        has_plain_rows = all(len(row) == len(slots) and row.stride(0) == row[0].numel() for row in rows)
        layers.append(ExpertLayer(name, slots, count, rows if has_plain_rows else []))
    return layers


def experts_held(model: nn.Module) -> str:
    maps = list(dict.fromkeys(ranges(held) for _, _, held in _expert_layers(model)))
    return " ".join(maps) if len(maps) <= 2 else "by-layer"


def _expert_layers(model: nn.Module) -> Iterator[tuple[str, FusedMoE, Sequence[int]]]:
    """Each with the routed experts that it holds, in the order of its slots."""
    placed = get_global_expert_location_metadata()
    for name, layer in model.named_modules():
        if isinstance(layer, FusedMoE):
            count = private.LOCAL_EXPERTS.of(layer)
            first = private.EXPERT_RANK.of(layer) * count
            slots = range(first, first + count)
            if placed and layer.uses_expert_location:
                slots = placed.physical_to_logical_map_cpu[layer.layer_id, slots.start : slots.stop].tolist()
            yield name, layer, slots
