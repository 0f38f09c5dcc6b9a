"""Finds the runs of memory that a set of tensors covers. Tensors that overlap share one span."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from modelexpress.errors import WeightsError
from modelexpress.pieces.fragments import Ints, addresses
from modelexpress.pieces.regions import Spans, merge


@dataclass(frozen=True)
class TensorSpans(Spans):
    devices: list[torch.device]  # One for each region.
    forms: list[str]  # The distinct combinations of device, dtype, shape and stride.
    views: Ints  # A row for each tensor: form, span (-1 if it has no bytes), offset in the span.
    # Keeps the memory alive even if a tensor is given other data.
    storages: list[torch.UntypedStorage]

    def form_of(self, tensor: int) -> tuple[str, torch.device]:
        """Without the number of its region, which differs between stores."""
        form, span, _ = self.views[tensor]
        return self.forms[form].partition(" (region")[0], self.devices[self.region[span]]

    def address_of(self, tensor: int) -> int:
        _, span, offset = self.views[tensor]
        return int(self.address[span] + offset)


def find_spans(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> TensorSpans:
    """The result depends on the order of `names` and not on where the tensors happen to lie."""
    devices: list[torch.device] = []
    form_index: dict[tuple[object, ...], int] = {}
    forms: list[tuple[str, int, int]] = []
    tensor_forms, starts, storages = [], [], []
    for name, tensor in zip(names, tensors, strict=True):
        try:
            key = (tensor.device, tensor.dtype, tensor.shape, tensor.stride())
            starts.append(tensor.data_ptr())
            storages.append(tensor.untyped_storage())
        except RuntimeError as error:
            raise WeightsError(f"{name} is not a dense tensor in ordinary memory: {error}") from None
        form = form_index.get(key)
        if form is None:
            form = form_index[key] = len(forms)
            forms.append(_describe(name, tensor, devices))
        tensor_forms.append(form)

    form_of = np.array(tensor_forms, np.int64)
    region, extent = np.array([form[1:] for form in forms], np.int64).reshape(-1, 2)[form_of].T
    start = addresses(starts)
    if (freed := np.flatnonzero((start == 0) & (extent > 0))).size:
        raise WeightsError(f"{names[freed[0]]} has no memory: its storage was freed")

    # Addresses lie within 2**55 of zero, so this lays the regions end to end on one line.
    filled = np.flatnonzero(extent)
    line = start + (region << 56)
    order = filled[np.argsort(line[filled], kind="stable")]
    opens, ends = merge(line[order], line[order] + extent[order])
    first_tensor = np.minimum.reduceat(order, opens) if opens.size else opens
    lowest = order[opens]
    ranking = np.lexsort((first_tensor, region[lowest]))
    lowest, ends = lowest[ranking], ends[ranking]

    views = np.stack([form_of, np.full_like(form_of, -1), np.zeros_like(form_of)], axis=1)
    views[order, 1] = np.repeat(np.argsort(ranking), np.diff(opens, append=order.size))
    views[order, 2] = start[order] - start[lowest][views[order, 1]]
    texts = [form[0] for form in forms]
    return TensorSpans(region[lowest], start[lowest], ends - line[lowest], devices, texts, views, storages)


def _describe(name: str, tensor: torch.Tensor, devices: list[torch.device]) -> tuple[str, int, int]:
    """A form's text, its region, and the bytes from its first element to the end of its last."""
    if tensor.is_quantized:
        raise WeightsError(f"{name} is a {tensor.dtype} tensor, whose scales are not in its memory")
    if tensor.device.type not in ("cpu", "cuda", "xpu", "meta"):  # ROCm's devices are called cuda too.
        raise WeightsError(f"{name} is on a {tensor.device.type} device; only host, GPU and XPU memory can be shared")
    dtype = str(tensor.dtype).removeprefix("torch.")
    text = f"{dtype}{list(tensor.shape)} with stride {list(tensor.stride())} on {tensor.device.type}"
    if tensor.is_meta or not tensor.numel():
        return text, 0, 0
    if tensor.device not in devices:
        devices.append(tensor.device)
    region = devices.index(tensor.device)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return f"{text} (region {region})", region, (last + 1) * tensor.element_size()
