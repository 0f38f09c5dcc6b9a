"""A span runs from a strided view's first byte to its last. What lies between may be the caller's other data."""

import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from modelexpress.model.weights import Weights


def without_gaps(weights: Weights) -> tuple[Weights, Callable[[], None]]:
    """Weights that hold compact copies of the tensors that leave gaps, and what copies those back after a pull."""
    originals = {weights.layout.names[index]: _distinct(weights.tensors[index]) for index in _with_gaps(weights)}
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in originals.items()}
    return weights.replacing(copies) if copies else weights, functools.partial(_copy_back, originals, copies)


def _copy_back(originals: dict[str, torch.Tensor], copies: dict[str, torch.Tensor]) -> None:
    with torch.inference_mode():
        for name, tensor in originals.items():
            tensor.copy_(copies[name])


def _with_gaps(weights: Weights) -> list[int]:
    """The indexes of the tensors in each span that has a byte of no tensor."""
    form, span, _ = weights.spans.views.T
    forms, examples = np.unique(form, return_index=True)
    strided = [number for number, index in zip(forms, examples, strict=True) if not _is_dense(weights.tensors[index])]
    members = defaultdict(list)
    for index in np.flatnonzero(np.isin(span, span[np.isin(form, strided)]) & (span >= 0)).tolist():
        members[span[index]].append(index)
    return [index for number, indexes in members.items() if not _covers(weights, number, indexes) for index in indexes]


def _covers(weights: Weights, span: int, indexes: list[int]) -> bool:
    tensors, size = [weights.tensors[index] for index in indexes], int(weights.spans.size[span])
    if any(_is_dense(tensor) and _distinct(tensor).nbytes == size for tensor in tensors):
        return True
    if sum(tensor.nbytes for tensor in tensors) < size:
        return False
    is_used = torch.zeros(size, dtype=torch.bool, device="cpu")
    for tensor, offset in zip(tensors, weights.spans.views[indexes, 2].tolist(), strict=True):
        strides = [stride * tensor.element_size() for stride in tensor.stride()]
        is_used.as_strided([*tensor.shape, tensor.element_size()], [*strides, 1], offset).fill_(True)
    return bool(is_used.all())


def _is_dense(tensor: torch.Tensor) -> bool:
    distinct = _distinct(tensor)
    return distinct.permute(sorted(range(distinct.ndim), key=distinct.stride, reverse=True)).is_contiguous()


def _distinct(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of an expanded tensor, which cannot be written to."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.detach().as_strided(sizes, tensor.stride())
