"""A tiny random checkpoint for an architecture in vLLM's registry."""

import json
import os
import re
import sys

import torch
import transformers
from safetensors.torch import load_file, save_file

from examples.tiny_moe import add_byte_tokenizer
from tests.zoo.configs import shrink

_MOST_PARAMETERS = 120_000_000


class Maker:
    """Lives in a process of its own, since a model's code may crash or take all memory."""

    def __init__(self, log):
        os.dup2(os.open(log, os.O_WRONLY | os.O_TRUNC | os.O_CREAT), sys.stderr.fileno())

    def make(self, name, folder, seed):
        from tests.zoo.cases import recipe_for

        make(name, recipe_for(name), folder, seed)


def make(architecture, recipe, folder, seed=1):
    model_class = getattr(transformers, recipe.like or architecture)
    config = shrink(model_class.config_class, recipe.changes)
    with torch.device("meta"):
        if (count := model_class._from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"its config does not shrink below {count / 1e6:.0f} million parameters")
    torch.manual_seed(seed)
    model = model_class._from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        # Norms and biases start as ones and zeros, which a load that missed them could get right by chance.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor += torch.randn_like(tensor) * 0.02
    model.generation_config = transformers.GenerationConfig() if model.can_generate() else None
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text()) | {"architectures": [architecture]} | recipe.published
    add_byte_tokenizer(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for old, new in recipe.renames.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    tensors.pop("", None)
    if recipe.edit:
        recipe.edit(tensors, saved)
    _save(tensors, saved, folder)
    if recipe.draft:
        _save(*recipe.draft(tensors, saved), folder / "draft")


def _save(tensors, config, folder):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({name: v for name, v in config.items() if v is not ...}))
