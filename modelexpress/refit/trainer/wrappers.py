"""Sees through what trainers wrap a model in, and refuses tensors that are not the model's weights."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from modelexpress.errors import RefitError
from modelexpress.refit.slices import Slice

# torch.compile, activation checkpointing, FSDP and Lightning Fabric, each of which may wrap any module.
_ANYWHERE = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module|_original_module)\."
)
# DDP, DeepSpeed, Megatron's Float16Module, averaged models and TRL's value head wrap the whole.
# A draft keeps its own prefix.
_AT_THE_START = re.compile(r"^(draft\.)?((module|pretrained_model)\.)+")
# Transformer Engine keeps its FP8 history in a state dict, and an averaged model its count.
# A value head is only for training.
_NOT_A_WEIGHT = re.compile(r"(.*\.)?_extra_state\d*|n_averaged|v_head\.summary\.(weight|bias)")

_MERGE = (
    "is a PEFT model's, whose base weights lack the adapter. Publish the state dict of a merged copy, such as "
    "copy.deepcopy(model).merge_and_unload()"
)
_REFUSED = {
    # Phi-4's checkpoint has two adapters of its own, which the engine knows.
    r"\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)\.(?!vision\.|speech\.)": _MERGE,
    r"\.(modules_to_save|ia3_l|trainable_tokens_delta)\.": _MERGE,
    r"^prompt_encoder\.|^base_model\.model\.": _MERGE,
    # These are the names in loralib, torchtune and DeepSpeed-Chat.
    r"\.lora_(A|B|a\.weight|b\.weight|left_weight|right_weight)$": (
        "is a LoRA adapter's, which the base weights lack. Merge the adapters, and publish only the merged weights"
    ),
    r"(^|\.)_flat_param$": "is FSDP's flat buffer of many weights. Publish state_dict(), and not named_parameters()",
    r"\.parametrizations\.\w+\.original$|\.weight_orig$": (
        "is only what a weight is computed from. Publish the module's `weight` under the checkpoint's name"
    ),
}
_REFUSED_NAME = re.compile("|".join(_REFUSED))


def unwrapped(weights: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    """The same tensors, under the checkpoint's names. What is no pair of a name and a tensor is passed on."""
    for given, value in weights:
        if not isinstance(given, str):
            yield given, value
            continue
        name = _AT_THE_START.sub(r"\1", _ANYWHERE.sub("", given))
        if _NOT_A_WEIGHT.fullmatch(name):
            continue
        if _REFUSED_NAME.search(name):
            raise RefitError(f"{given} {next(why for pattern, why in _REFUSED.items() if re.search(pattern, name))}.")
        if hasattr(value, "local_shards"):  # FSDP's sharded state dict.
            shards = value.local_shards()
            yield from ((name, Slice(part.tensor, part.metadata.shard_offsets, value.size())) for part in shards)
        elif isinstance(value, torch.Tensor) and value.shape == (0,) and name.endswith(".weight"):
            raise RefitError(
                f"{given} has no values on this rank, as under DeepSpeed's ZeRO-3 or in FSDP's named_parameters(). "
                "Publish a stream that gathers each parameter, or FSDP's state_dict()."
            )
        else:
            yield name, value
