"""What adapters do alike with a built model."""

import contextlib
import gc
import platform
from collections.abc import Iterable
from importlib import metadata

import torch
from torch import nn


def platform_facts(device: torch.device, libraries: Iterable[str]) -> dict[str, str]:
    """`libraries` are those whose packing can change between releases with no change of shape."""
    facts = {"the hardware": _hardware(device)}
    for library in ("torch", *libraries):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[f"the version of {library}"] = metadata.version(library)
    return facts


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return "compute capability {}.{}".format(*torch.cuda.get_device_capability(device))
    # The instructions that CPU backends choose their packing by.
    features = {"bf16": torch.cpu._is_avx512_bf16_supported(), "amx": torch.cpu._is_amx_tile_supported()}
    return " ".join([platform.machine(), torch.backends.cpu.get_cpu_capability(), *filter(features.get, features)])


def empty_parameters(model: nn.Module) -> None:
    """An engine may still hold a model that we have given up, so its memory is released by hand."""
    for parameter in model.parameters():
        if not hasattr(parameter, "__tensor_flatten__"):
            nothing = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
            vars(torch._C.TensorBase)["data"].__set__(parameter, nothing)  # A subclass may forbid its own `data`.


def reclaim(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
