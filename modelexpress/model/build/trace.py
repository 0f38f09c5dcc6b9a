"""Follows placeholder values through every torch operation, to find any that a pull would leave in place."""

import contextlib
import dis
import gc
import sys
import types
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelexpress.model.build.operations import only_views, storages, written
from modelexpress.model.weights import Weights

_TORCH_AND_WE = (str(Path(torch.__file__).parent), __file__, str(Path(__file__).parents[2] / "parts"))
# These methods hand values to Python without an operation that a mode could see.
_UNSEEN_EXITS = frozenset({"numpy", "tolist"})


class Survivor(NamedTuple):
    memory: "weakref.ref[torch.UntypedStorage]"
    description: str


class Trace(TorchDispatchMode):
    """Kernels that bypass torch's dispatcher, as Triton's do, are not seen."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Memory that depends on placeholders, and the line of code that made it so.
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        self._read_numbers: set[types.CodeType] = set()  # Functions in which placeholders have left torch.
        self._eager = contextlib.ExitStack()

    def __enter__(self) -> "Trace":
        # Torch cannot compile under a mode. Left to try, it raises, or never compiles that function again.
        self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        with self._eager:
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def mark(self, tensors: Iterable[torch.Tensor]) -> None:
        origin = ""
        for storage in storages(tensors):
            if storage not in self._origins:
                self._origins[storage] = origin = origin or _calling_line()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        # Most operations of a load are views, which matter only if their function goes on to leave torch.
        if only_views(func) and not _UNSEEN_EXITS.intersection(_caller().f_code.co_names):
            return result
        name = func.__name__.partition(".")[0]
        takes_only_the_shape = name.endswith("_like") or name.startswith("new_")
        # In inference mode, `table.to(weight)` and `table.view_as(weight)` arrive whole. They read only the table.
        given = (
            args[:1]
            if func.namespace == "aten" and (name == "to" or name.endswith("_as"))
            else [*args, *kwargs.values()]
        )
        # Layers that have no memory at first get their placeholders from this operation.
        if name == "uniform_" or (not takes_only_the_shape and any(s in self._origins for s in storages(given))):
            self.mark([result, *written(func, args, kwargs, but="workspace")])
            code = _caller().f_code
            if name in ("item", "_local_scalar_dense") or _UNSEEN_EXITS.intersection(code.co_names):
                self._read_numbers.add(code)
        return result

    def attributes_set_from_numbers(self) -> set[str]:
        """A Python number cannot be followed, so this is every attribute that a function sets if it has read one."""
        steps = (step for code in self._read_numbers for step in dis.get_instructions(code))
        return {step.argval for step in steps if step.opname == "STORE_ATTR"}

    def survivors(self, weights: Weights) -> list[Survivor]:
        """What is alive, depends on placeholders, and lies outside the memory that a pull fills."""
        filled = _Filled(weights)
        if not self._not_wholly_in(filled):
            return []
        gc.collect()
        suspects = self._not_wholly_in(filled)
        views: dict[torch.UntypedStorage, list[torch.Tensor]] = {storage: [] for storage in suspects}
        for tensor in [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)] if views else ():
            for storage in storages([tensor]):
                views.get(storage, []).append(tensor)
        found = []
        for storage, tensors in views.items():
            # The rest of a storage may be padding, which no tensor views.
            outside = [tensor for tensor in tensors if not filled.holds(*_extent(tensor))]
            bases = {id(tensor._base) for tensor in tensors if filled.holds(*_extent(tensor))}
            if outside := [tensor for tensor in outside if id(tensor) not in bases]:
                what = _name(outside[0]) or f"a tensor of shape {list(outside[0].shape)}"
            elif tensors:
                continue
            else:
                what = "a tensor that native code holds"
            found.append(Survivor(weakref.ref(storage), f"{what} (made at {self._origins[storage]})"))
        return found

    def _not_wholly_in(self, filled: "_Filled") -> list[torch.UntypedStorage]:
        return [storage for storage in list(self._origins) if not filled.holds(storage.data_ptr(), storage.nbytes())]


class _Filled:
    def __init__(self, weights: Weights) -> None:
        order = np.argsort(weights.spans.address)
        self._starts, self._ends = weights.spans.address[order], (weights.spans.address + weights.spans.size)[order]

    def holds(self, address: int, nbytes: int) -> bool:
        """Spans that touch are not joined, so a storage that several fill is looked at tensor by tensor."""
        index = int(np.searchsorted(self._starts, address, side="right")) - 1
        return not nbytes or (index >= 0 and address + nbytes <= self._ends[index])


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0


def _caller() -> types.FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH_AND_WE):
        frame = frame.f_back
    return frame


def _calling_line() -> str:
    frame = _caller()
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"


def _name(tensor: torch.Tensor) -> str:
    """The attribute, variable or key that holds it, if any does."""
    for referrer in gc.get_referrers(tensor):
        table = referrer if isinstance(referrer, dict) else vars(referrer) if type(referrer).__dictoffset__ else {}
        for key, value in list(table.items()):
            if value is tensor and isinstance(key, str):
                return key
    return ""
