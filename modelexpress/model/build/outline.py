"""The names, shapes and dtypes of the tensors that a model was given to load.

Some models create or drop tensors as they read those. A target gets the same model by loading made-up ones.
"""

import base64
import contextlib
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from modelexpress import limits
from modelexpress.model.contents import ModelContents

# One list for each call of `load_weights`.
Outline = list[list[tuple[str, str, list[int]]]]

# A model may keep a small tensor as it was given. A larger one is one value, repeated in no memory.
_LARGEST_REAL_BYTES = 1 << 20
_VALUE = 2**-7


@contextlib.contextmanager
def recording(
    model: nn.Module,
    outline: Outline,
    around_each_call: Callable[[], contextlib.AbstractContextManager[None]],
    on_tensor: Callable[[str, torch.Tensor], None] = lambda name, tensor: None,
) -> Iterator[None]:
    load_weights, own = getattr(model, "load_weights", None), vars(model).get("load_weights")

    def noted(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        outline.append(entries := [])
        for name, tensor in weights:
            entries.append((name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)))
            on_tensor(name, tensor)
            yield name, tensor

    def load_and_note(weights: Iterable[tuple[str, torch.Tensor]], *args: Any, **kwargs: Any) -> Any:
        given = noted(weights) if isinstance(weights, Iterator) else list(noted(weights))
        with around_each_call():
            return load_weights(given, *args, **kwargs)  # type: ignore[misc]

    vars(model)["load_weights"] = load_and_note
    try:
        yield
    finally:
        del vars(model)["load_weights"]
        vars(model).update({"load_weights": own} if own else {})


def made_up(entries: list[tuple[str, str, list[int]]], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    for name, dtype_name, shape in entries:
        value = made_up_value(dtype_name)
        is_small = math.prod(shape) * value.element_size() <= _LARGEST_REAL_BYTES
        yield name, value.expand(shape).clone() if is_small else value.to(device).expand(shape)


def made_up_value(dtype_name: str) -> torch.Tensor:
    dtype = getattr(torch, dtype_name)
    return torch.tensor(_VALUE if dtype.is_floating_point else 0, device="cpu").to(dtype)


def pack(value: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def unpack(text: str | None) -> Any:
    return json.loads(zlib.decompressobj().decompress(base64.b64decode(text), limits.MESSAGE_BYTES)) if text else []


def structure(contents: ModelContents) -> dict[str, object]:
    """All but the values."""
    shapes = {name: None if nn.parameter.is_lazy(t) else (t.dtype, t.shape) for name, t in contents.tensors.items()}
    return {**contents.classes, **shapes}


def deferred_layers(contents: ModelContents) -> tuple[str, ...]:
    """Layers that quantise as they load begin with no memory. An engine's own placeholders complete those too."""
    return tuple({name.rpartition(".")[0] + "." for name, tensor in contents.tensors.items() if tensor.is_meta})


def has_hollow_parameters(contents: ModelContents) -> bool:
    """Such a parameter keeps its values in other tensors, where an engine's own placeholders do not reach."""
    hollow = tuple(f"{name}." for name in contents.checkpointed if _is_empty(contents.tensors[name]))
    return any(name.startswith(hollow) for name in contents.tensors)


def _is_empty(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and not tensor.numel()
