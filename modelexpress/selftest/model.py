"""Made-up weights with the shapes, dtypes and views of an FP8 mixture of experts."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from modelexpress.errors import WeightsError
from modelexpress.identity.source import SourceIdentity
from modelexpress.model.device.accelerator import HOST

IDENTITY = SourceIdentity(model_name="modelexpress/selftest", revision="1", dtype="bfloat16")
LAYER_BYTES = 32 << 20
_EXPERTS, _HIDDEN, _INNER = 8, 1024, 1024
_ODD_NUMBER = 0x1E3779B97F4A7C15

Tensors = dict[str, torch.Tensor]


def memory_kinds() -> list[str]:
    gpus = ["cuda", "cuda-expandable"] if torch.cuda.is_available() else ["xpu"] if torch.xpu.is_available() else []
    return ["host", *gpus]


def use_memory(kind: str, *, is_reader: bool = False) -> torch.device:
    """Call it once in a process, before anything is allocated. A reader takes a second GPU if there is one."""
    if kind.startswith("cuda"):
        torch.cuda.memory._set_allocator_settings(f"expandable_segments:{kind == 'cuda-expandable'}")
    if kind == "host":
        return HOST
    torch.accelerator.set_device_index(index := int(is_reader and torch.accelerator.device_count() > 1))
    return torch.device(kind.partition("-")[0], index)


def empty_model(layers: int, device: torch.device) -> Tensors:
    shapes: dict[str, tuple[Any, ...]] = {
        "experts.w13": (torch.float8_e4m3fn, _EXPERTS, 2 * _INNER, _HIDDEN),
        "experts.w2": (torch.float8_e4m3fn, _EXPERTS, _HIDDEN, _INNER),
        "experts.w13_scale": (torch.float32, _EXPERTS, 2 * _INNER // 128, _HIDDEN // 128),
        "experts.w2_scale": (torch.float32, _EXPERTS, _HIDDEN // 128, _INNER // 128),
        "attention.qkv": (torch.bfloat16, 3 * _HIDDEN, _HIDDEN),
        "attention.out": (torch.bfloat16, _HIDDEN, _HIDDEN),
        "attention.sinks": (torch.bfloat16, 13),
        "norm": (torch.bfloat16, _HIDDEN),
        "router": (torch.bfloat16, _EXPERTS, _HIDDEN),
    }
    # GPU models keep a few tensors on the host.
    model = {"expert_map": torch.zeros(_EXPERTS, dtype=torch.int32)}
    try:
        for layer, (name, (dtype, *shape)) in itertools.product(range(layers), shapes.items()):
            zeros = torch.zeros(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device=device)
            model[f"{layer}.{name}"] = zeros.view(dtype).view(shape)
    except torch.OutOfMemoryError:
        raise WeightsError(f"{device} has no room for the test's weights. Pass a lower --gigabytes.") from None
    for layer in range(layers):
        query, key, _ = model[f"{layer}.attention.qkv"].chunk(3)
        model |= {f"{layer}.attention.q": query, f"{layer}.attention.k_transposed": key.t()}
    return model


def fill(model: Tensors) -> None:
    for data, expected in _with_expected(model):
        data.copy_(expected)


def clear(model: Tensors) -> None:
    for tensor in model.values():
        _bytes_of(tensor).zero_()


def is_filled(model: Tensors) -> bool:
    """Compares every byte, and so does not rest on the digests."""
    return all(torch.equal(data, expected) for data, expected in _with_expected(model))


def flip_a_bit(model: Tensors) -> None:
    data = _bytes_of(model["0.experts.w2"])
    data[-1] ^= 1
    data[-1].item()  # Waits for the device.


def _with_expected(model: Tensors) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each storage's bytes, and what they should be. No two words of the model are equal."""
    storages = {tensor.untyped_storage().data_ptr(): _bytes_of(tensor) for tensor in model.values()}
    for number, data in enumerate(storages.values(), start=1):
        words = torch.arange(number << 32, (number << 32) + len(data) // 8 + 1, device=data.device)
        yield data, words.mul_(_ODD_NUMBER).view(torch.uint8)[: len(data)]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
