"""What a TensorRT-LLM model sends, and what it says about itself.

Only a state dict's tensors are sent. A receiver derives the rest in `cache_derived_state`, which the engine
runs later and has shown to equal a storage load for each model that it qualifies. Copying a source's flags as well
could make that step skip its work.
"""

from collections.abc import Mapping

import torch
from torch import nn

from modelexpress.model.contents import add_tensor, join
from modelexpress.model.discover import require_memory
from modelexpress.model.weights import Weights


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Tied tensors appear under each name, so that the layout shows the tie."""
    tensors: dict[str, torch.Tensor] = {}
    for path, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                add_tensor(tensors, join(path, f".{name}"), tensor)
    return tensors


def weights_of(model: nn.Module, facts: Mapping[str, str]) -> Weights:
    weights = Weights(tensors_of(model), facts)
    require_memory(model, weights)
    return weights


def facts_of(model: nn.Module) -> dict[str, str]:
    """To be taken before loading, the one moment at which a source and a receiver have done the same."""
    facts = {}
    for path, module in model.named_modules():
        facts[path] = type(module).__name__
        if (method := vars(module).get("quant_method")) is not None:
            facts[join(path, ".quant_method")] = type(method).__name__
        if experts := _experts(module):
            facts[f"the expert map of {path}"] = experts
    return facts


def experts_held(model: nn.Module) -> str:
    return " ".join(dict.fromkeys(filter(None, map(_experts, model.modules()))))


def _experts(module: nn.Module) -> str:
    held = list(vars(module).get("initial_local_expert_ids") or ())
    if len(held) > 1 and held == list(range(held[0], held[-1] + 1)):
        return f"{held[0]}-{held[-1]}"
    return ",".join(map(str, held))
