"""vLLM's CPU backend packs linear weights into opaque handles, which can be neither read nor filled.

Packing is held back until the plain weights have been discovered and, on a target, pulled. The share then keeps
the plain weights alive beside the packed ones.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from modelexpress.engines.patching import replaced
from modelexpress.errors import WeightsError
from modelexpress.model.weights import Weights


class HeldPacking:
    def __init__(self) -> None:
        self._held: list[Callable[[], None]] = []
        self._unpackers: dict[nn.Module, Callable[[], None]] = {}

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        from vllm.model_executor.kernels.linear.scaled_mm.cpu import ops
        from vllm.model_executor.layers import utils

        dispatch, create = utils.dispatch_cpu_unquantized_gemm, ops.create_onednn_scaled_mm

        def hold_linear(layer: Any, remove_weight: bool) -> None:
            if layer.weight.is_meta or layer.weight.ndim != 2:
                dispatch(layer, remove_weight)  # These end up in ordinary tensors.
                return
            layer.cpu_linear = nn.functional.linear

            def pack() -> None:
                if layer.cpu_linear is nn.functional.linear:
                    bias = None if getattr(layer, "bias", None) is None else layer.bias.data
                    self._unpackers[layer] = functools.partial(unpack_linear, layer, layer.weight, bias, remove_weight)
                    dispatch(layer, remove_weight)

            self._held.append(pack)

        def unpack_linear(layer: Any, weight: nn.Parameter, bias: torch.Tensor | None, remove_weight: bool) -> None:
            layer.weight = weight
            hold_linear(layer, remove_weight)
            if bias is not None and bias.dtype != layer.bias.dtype:
                # The kernel for AMX has made a copy in float32, which must keep its address as all tensors do.
                packed, layer.bias.data = layer.bias.data, bias
                self._held.append(lambda: setattr(layer.bias, "data", packed.copy_(layer.bias.data)))

        def hold_int8(weight: torch.Tensor, *rest: Any) -> Any:
            handler = ops.CPUDNNLGEMMHandler()
            handler.plain = (weight, *rest)

            def pack() -> None:
                packed = create(*vars(handler).pop("plain"))
                handler.__dict__, packed.__dict__ = packed.__dict__, handler.__dict__

            self._held.append(pack)
            return handler

        with (
            replaced(utils, "dispatch_cpu_unquantized_gemm", hold_linear),
            replaced(ops, "create_onednn_scaled_mm", hold_int8),
        ):
            yield

    def pack(self) -> None:
        while self._held:
            self._held.pop(0)()

    def unpack(self) -> None:
        while self._unpackers:
            self._unpackers.popitem()[1]()

    def forget(self) -> None:
        self._held.clear()
        self._unpackers.clear()


def refuse_opaque(weights: Weights) -> None:
    """A kernel that packed by some other route would keep its placeholder values through a pull."""
    for name, kind in weights.layout.facts.items():
        if kind == "CPUDNNLGEMMHandler" and f"{name}.plain[0]" not in weights.layout.names:
            raise WeightsError(f"{name} keeps its weight in native code, where it cannot be read")
