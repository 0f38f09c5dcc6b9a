"""Walks a model's object graph and notes every tensor, plain value and class in it."""

import array
import contextlib
import ctypes
import enum
import functools
import re
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from modelexpress.errors import WeightsError

# Attributes and libraries that hold the state of a process in any model.
_PROCESS_NAMES = re.compile(
    r"training|(.*_)?(kv_caches?|topk_indices_buffer|workspace|scratch|name_or_path)"
    r"|_?(workspace|scratch)_(buf\w*|size|tensor)"
)
# These mean a handle when they name an integer. A tensor named row_ptr may well be a weight.
_HANDLE_NAMES = re.compile(r"(.*_)?(ptr|pid|fd|stream|local_rank|device_id|device_index)")
_PROCESS_PACKAGES = (
    *("asyncio", "concurrent", "logging", "multiprocessing", "queue", "socket", "threading", "typing", "weakref"),
    *(
        "modelexpress",
        "torch._dynamo",
        "torch._inductor",
        "torch._ops",
        "torch.distributed",
        "torch.utils.hooks",
        "triton",
    ),
    *("transformers.configuration_utils", "transformers.generation", "transformers.tokenization_utils_base"),
)
_NUMBERS = (bool, int, float, type(None))
_PLAIN = frozenset({*_NUMBERS, str})
_NEVER_DROPPED = (nn.Module, nn.Parameter, float)
_LABELS = (str, bytes, complex, enum.Enum, np.generic, torch.dtype)
_CONTAINERS = (list, tuple, deque, set, frozenset, dict)
_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Scope:
    """What an engine keeps per process, besides the usual. Parameters and modules are never left out."""

    names: str = ""
    packages: tuple[str, ...] = ()


class Slot(NamedTuple):
    """A place that holds a value. `kind` says how to write to it."""

    container: Any
    kind: str  # "attribute", "item", "cell" or "fixed"
    key: Any
    value: Any


class ModelContents:
    """Paths read like Python: `layers.0.helper.scales[1]`, with `<name>` for a closure's variable."""

    def __init__(self, model: nn.Module, scope: Scope) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.checkpointed: set[str] = set()  # The tensors that a state dict holds.
        self.values: dict[tuple[str, str], Slot] = {}  # By the owner's path and the step from it.
        self.dropped_by_name: list[tuple[str, str]] = []  # Each owner's path and the name, so that the value can go.
        self.owners: dict[str, Any] = {}
        self.classes: dict[str, str] = {"": type(model).__name__ + _settings_text(model)}
        # A refit walks the model while the engine is paused, and every layer has the same few names.
        self._is_process_name = functools.cache(re.compile(f"{_PROCESS_NAMES.pattern}|{scope.names}").fullmatch)
        self._is_engine_name = functools.cache(re.compile(scope.names).fullmatch)
        self._is_handle_name = functools.cache(_HANDLE_NAMES.fullmatch)
        self._packages = tuple(f"{package}." for package in _PROCESS_PACKAGES + scope.packages)
        self._is_foreign: dict[type, bool] = {}
        # Registered modules come first, so that a helper's reference to one cannot rename it.
        self._queue: deque[tuple[str, Any]] = deque(model.named_modules())
        self._seen = {id(module): path for path, module in self._queue}
        while self._queue:
            path, owner = self._queue.popleft()
            self.owners[path] = owner
            for step, slot in _slots(owner):
                self._visit(path, step, slot)

    def _visit(self, owner: str, step: str, slot: Slot) -> None:
        value = slot.value
        checkpointed = slot.kind == "registered" and slot.key not in slot.container._non_persistent_buffers_set
        is_plain = type(value) in _PLAIN  # Most values are, and asking torch's classes about one is slow.
        may_be_dropped = type(value) is not float if is_plain else not isinstance(value, _NEVER_DROPPED)
        if may_be_dropped:
            # A name alone is only a guess, which must not drop what a state dict holds. An engine knows.
            is_dropped = self._is_engine_name if checkpointed else self._is_process_name
            if isinstance(slot.key, str) and is_dropped(slot.key):
                self.dropped_by_name.append((owner, slot.key))
                return
            if not is_plain and not isinstance(value, torch.Tensor) and self._foreign(type(value)):
                return
        if is_plain:
            self._note_value(owner, step, slot, value)
            return
        path = join(owner, step)
        if isinstance(value, np.ndarray):
            value = _from_numpy(path, value)
        elif isinstance(value, _BUFFERS):
            slot = slot._replace(kind="fixed", value=(value := bytes(value)))
        if isinstance(value, torch.Tensor):
            add_tensor(self.tensors, path, value)
            if checkpointed:
                self.checkpointed.add(path)
        elif isinstance(value, torch.ScriptObject):
            raise WeightsError(f"{path} keeps its state in native code, where it cannot be read")
        elif type(value) in _NUMBERS or isinstance(value, _LABELS):
            self._note_value(owner, step, slot, value)
            return
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            self.values[owner, step] = slot._replace(value=f"<{value.__qualname__}>")
            if not isinstance(value, types.FunctionType):
                return
        elif isinstance(value, types.ModuleType | torch.device):
            return
        elif isinstance(value, nn.Module) and self._seen.get(id(value), path) != path:
            self.classes[path] = f"the module at {self._seen[id(value)] or 'the root'}"
        elif not isinstance(value, (*_CONTAINERS, types.MethodType, functools.partial)):
            self.classes[path] = type(value).__name__ + _settings_text(value)
        # Equal tuples may or may not be one object, which must not change the paths.
        if type(value) is tuple or id(value) not in self._seen:
            self._seen[id(value)] = path
            self._queue.append((path, value))

    def _note_value(self, owner: str, step: str, slot: Slot, value: Any) -> None:
        is_handle = not isinstance(value, float) and self._is_handle_name(str(slot.key))
        if slot.kind != "registered" and not is_handle and "*" not in step:
            self.values[owner, step] = slot
        elif isinstance(value, float):  # It has no place of its own, so all such are compared together.
            others = self.values[owner, step].value if (owner, step) in self.values else []
            self.values[owner, step] = slot._replace(kind="fixed", value=sorted([*others, value]))

    def _foreign(self, kind: type) -> bool:
        if kind not in self._is_foreign:
            bases = (base for base in kind.__mro__ if base.__name__ not in ("Generic", "Protocol"))
            self._is_foreign[kind] = any(f"{base.__module__}.".startswith(self._packages) for base in bases)
        return self._is_foreign[kind]


def join(owner: str, step: str) -> str:
    return owner + step if owner else step.removeprefix(".")


def add_tensor(tensors: dict[str, torch.Tensor], path: str, tensor: torch.Tensor) -> None:
    """A wrapper subclass, such as a DTensor, has no memory of its own: its inner tensors stand for it."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                add_tensor(tensors, f"{path}.{name}", inner)
    elif tensors.setdefault(path, tensor) is not tensor:
        raise WeightsError(f"{path} names several tensors. Keep them in a list, or under string keys.")


def _torch_settings(kind: type) -> Collection[str]:
    """What torch's own layers declare to be constant, such as their sizes."""
    return vars(kind).get("__constants__", ()) if kind.__module__.startswith("torch.nn.") else ()


def _settings_text(value: object) -> str:
    settings = [f"{name}={vars(value).get(name)}" for name in _torch_settings(type(value))]
    return f"({', '.join(settings)})" if settings else ""


def _from_numpy(path: str, values: np.ndarray[Any, Any]) -> Any:
    if values.dtype.kind not in "biufc":
        return tuple(values.tolist()) if values.ndim else values.item()
    if not values.flags.writeable or not values.dtype.isnative or min(values.strides, default=0) < 0:
        return values.tobytes()
    return torch.from_numpy(values)


def _slots(owner: Any) -> Iterator[tuple[str, Slot]]:
    if isinstance(owner, Mapping):
        kind = "item" if isinstance(owner, dict) else "fixed"
        yield from ((f"[{_key_text(key)}]", Slot(owner, kind, key, value)) for key, value in list(owner.items()))
    elif isinstance(owner, list | tuple | deque):
        kind = "fixed" if isinstance(owner, tuple) else "item"
        yield from ((f"[{index}]", Slot(owner, kind, index, value)) for index, value in enumerate(owner))
    elif isinstance(owner, set | frozenset):
        yield from (("[*]", Slot(owner, "fixed", None, value)) for value in owner)
    elif isinstance(owner, types.FunctionType):
        yield from _closure(owner)
        yield from _fixed(owner, "__defaults__", "__kwdefaults__")
    elif isinstance(owner, types.MethodType):
        yield from _fixed(owner, "__self__", "__func__")
        return
    elif isinstance(owner, functools.partial):
        yield from _fixed(owner, "func", "args", "keywords")
    yield from _attributes(owner)


def _attributes(owner: Any) -> Iterator[tuple[str, Slot]]:
    # Not getattr: a proxy's __getattr__ may load or raise.
    found = dict(object.__getattribute__(owner, "__dict__")) if type(owner).__dictoffset__ else {}
    for name, member in _declared_slots(type(owner)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[name] = member.__get__(owner)
    if isinstance(owner, nn.Module):
        for table in _MODULE_TABLES:
            for name, value in found.pop(table).items():
                yield f".{name}", Slot(owner, "registered", name, value)
        for name in (*_torch_settings(type(owner)), "_is_full_backward_hook"):
            found.pop(name, None)
        for name in [name for name in found if "_hooks" in name and isinstance(found[name], dict)]:
            if hooks := found.pop(name):  # They are keyed by a counter that the whole process shares.
                found[name] = tuple(hooks.values())
    for name in sorted(found, key=str):
        if not (type(found[name]) in (tuple, set) and not found[name]):
            yield f".{name}", Slot(owner, "attribute", name, found[name])


@functools.lru_cache(maxsize=1024)
def _declared_slots(kind: type) -> list[tuple[str, Any]]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [(name, member) for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Slot]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            slot = Slot(cell, "cell", name, cell.cell_contents)
        except ValueError:  # The variable was never bound.
            continue
        yield f"<{name}>", slot


def _fixed(owner: Any, *names: str) -> Iterator[tuple[str, Slot]]:
    return ((f".{name}", Slot(owner, "fixed", name, getattr(owner, name))) for name in names)


def _key_text(key: object) -> str:
    """Other keys may print as an address, which differs between processes."""
    if isinstance(key, tuple):
        return ", ".join(map(_key_text, key))
    if isinstance(key, torch.device):
        return key.type
    return repr(key) if isinstance(key, _NUMBERS + _LABELS) else "*"
