"""Some layers make a copy of a weight at their first request, in the form that a kernel wants, and never again.

An engine's own reload leaves those copies stale. Each engine has a table of the ones that we know.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from modelexpress.engines.patching import PrivateName
from modelexpress.errors import RefitError

# By the attribute that holds the copy. The function gets the layer and the copy, which it must refill in place, since
# a captured graph has its address. None stands for a copy that only the engine can make.
Copies = Mapping[PrivateName, Callable[[Any, Any], object] | None]


def require_refillable(model: nn.Module, copies: Copies) -> None:
    for path, _, name, _ in _made(model, {name: None for name, refill in copies.items() if not refill}):
        raise RefitError(
            f"{path} serves from a copy of its weights, {name.name}, which the engine never makes again. "
            "Turn off the kernel that needs it, or start a new replica from a checkpoint of each version."
        )


def refill_copies(model: nn.Module, copies: Copies) -> None:
    with torch.inference_mode():  # A request made them, and so in this mode.
        for _, layer, name, copy in _made(model, copies):
            if refill := copies[name]:
                refill(layer, copy)


def _made(model: nn.Module, copies: Copies) -> Iterator[tuple[str, nn.Module, PrivateName, Any]]:
    for path, layer in model.named_modules():
        for name in copies:
            if (copy := vars(layer).get(name.name)) is not None:
                yield path, layer, name, copy
