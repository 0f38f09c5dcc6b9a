"""Makes an engine's random placeholders cheaply. A CPU takes far longer to draw a model's values than to pull them."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelexpress.pieces.regions import ask_for_huge_pages

# A prime, so that the rows and the experts of a tensor still differ from each other.
_DRAWN = 65_537


class RepeatedRandoms(TorchDispatchMode):
    """Draws only the start of a large tensor on the host, and repeats that."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.ops.aten.uniform_.default or not _is_large_and_plain(tensor := args[0]):
            return func(*args, **kwargs)
        ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
        flat = tensor.detach().view(-1)
        drawn, whole = func(flat[:_DRAWN], *args[1:], **kwargs), flat.numel() // _DRAWN * _DRAWN
        flat[_DRAWN:whole].view(-1, _DRAWN).copy_(drawn)
        flat[whole:].copy_(drawn[: flat.numel() - whole])
        return tensor


def _is_large_and_plain(tensor: torch.Tensor) -> bool:
    is_plain = not hasattr(tensor, "__tensor_flatten__") and tensor.device.type == "cpu" and tensor.is_contiguous()
    return is_plain and tensor.numel() > 2 * _DRAWN
