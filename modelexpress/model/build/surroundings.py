"""Watches the class attributes and the globals of a model's code, where loading may leave a value too."""

import copy
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from modelexpress.identity.source import exact
from modelexpress.model.contents import ModelContents

_LIBRARIES = ("torch", "numpy", "modelexpress", *sys.stdlib_module_names)
_DEPTH = 3
_ABSENT = object()


class Surroundings:
    """Made before loading begins. Integers and text are left alone, since here they are mostly counters and names."""

    def __init__(self, contents: ModelContents) -> None:
        classes = {base for kind in set(map(type, contents.owners.values())) for base in kind.__mro__}
        classes = {kind for kind in classes if str(kind.__module__).partition(".")[0] not in _LIBRARIES}
        self._scopes: dict[str, Any] = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in classes}
        self._scopes |= {name: sys.modules[name] for name in {kind.__module__ for kind in classes} & set(sys.modules)}
        self._before = {(scope, name): (value, _floats(value), _entries(value)) for scope, name, value in self._all()}

    def _all(self) -> Iterator[tuple[str, str, Any]]:
        for scope, thing in self._scopes.items():
            yield from ((scope, name, value) for name, value in list(vars(thing).items()) if name[:2] != "__")

    def _former(self, scope: str, name: str) -> tuple[Any, list[str], Any]:
        return self._before.get((scope, name), (_ABSENT, [], None))

    def facts(self) -> dict[str, str]:
        """A target cannot take these over, so they must match."""
        return {
            f"{scope}.{name}": exact(", ".join(floats))
            for scope, name, value in self._all()
            if (floats := _floats(value)) != self._former(scope, name)[1]
        }

    def undo(self, memory: Collection[torch.UntypedStorage]) -> None:
        """Takes back changed floats, and tensors in that `memory`. A cache would hand them to the next model."""
        for scope, name, value in list(self._all()):
            before, floats, entries = self._former(scope, name)
            tensors = [leaf for leaf in _leaves(value) if issubclass(type(leaf), torch.Tensor)] if memory else []
            if type(value) is set and value is before:
                # Post-processing notes by address what it has done, and the next model may get the same addresses.
                value -= {member for member in value - entries if type(member) is int}
            if memory and hasattr(type(value), "cache_clear"):
                value.cache_clear()
            elif _floats(value) != floats or any(tensor.untyped_storage() in memory for tensor in tensors):
                if before is _ABSENT:
                    delattr(self._scopes[scope], name)
                else:
                    setattr(self._scopes[scope], name, before)
                if entries is not None:
                    before.clear()
                    before.extend(entries) if isinstance(before, list) else before.update(entries)


def _entries(value: object) -> object:
    return copy.copy(value) if type(value) in (dict, list, set) else None


def _leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    if type(value) not in (dict, list, tuple, set):
        yield value
    elif depth:
        for inner in list(value.values() if isinstance(value, dict) else value):
            yield from _leaves(inner, depth - 1)


def _floats(value: object) -> list[str]:
    leaves = [leaf for leaf in _leaves(value) if issubclass(type(leaf), float | np.floating | np.ndarray)]
    return [exact(leaf.tobytes().hex()) if isinstance(leaf, np.ndarray) else repr(leaf) for leaf in leaves]
