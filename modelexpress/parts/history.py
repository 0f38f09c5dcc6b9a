"""Watches a load, to learn what each tensor was made from: which elements of the checkpoint, by which operations.

That is the evidence that two ranks hold the same weights. It needs no knowledge of how a model divides them.
"""

import contextlib
import logging
import re
import secrets
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import xxhash
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

from modelexpress.model.build.operations import named_arguments, only_views, storages, tensors_in, written
from modelexpress.model.build.untouched import bytes_of, digest_of

log = logging.getLogger(__name__)

_SAMPLES_PER_AXIS = 5
_COLLECTIVE = re.compile(r"c10d|all_?reduce|all_?gather|reduce_scatter")
_REDUCTIONS = re.compile(r"a?(max|min)|aminmax|sum|mean|median|prod|std|var|(linalg_vector_)?norm")
# These hand values to Python or to native code, without an operation that a dispatch mode could see.
_EXITS = frozenset({"tolist", "numpy", "data_ptr", "__array__", "__dlpack__"})


class View(NamedTuple):
    """In elements, and without the axes of length 1."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, start: int = 0) -> "View":
        """`start` is the byte from which the offset counts."""
        axes = [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] != 1]
        offset = int(tensor.storage_offset()) - start // tensor.element_size()
        return cls(tensor.dtype, offset, tuple(n for n, _ in axes), tuple(step for _, step in axes))

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))

    def in_bytes(self) -> tuple[int, int]:
        return self.offset * self.dtype.itemsize, self.end * self.dtype.itemsize

    def row(self, index: int) -> "View":
        return View(self.dtype, self.offset + index * self.stride[0], self.shape[1:], self.stride[1:])


class Write(NamedTuple):
    into: View
    value: str | tuple[str, View]  # A computation, or for a plain copy, a tensor of the checkpoint and the view of it.
    names: frozenset[str]  # The checkpoint's tensors that it depends on.


class _Given(NamedTuple):
    name: str
    start: int  # Its bytes in its storage.
    end: int
    filler: torch.Tensor | None


@dataclass
class Memory:
    given: _Given | None = None  # Set if it holds a tensor of the checkpoint.
    writes: list[Write] = field(default_factory=list)
    extents: list[tuple[int, int]] = field(default_factory=list)  # The bytes of each write.
    names: set[str] = field(default_factory=set)
    state: int = 0  # Sums up the writes in any order, since a model may load on several threads.
    sample: tuple[View, torch.Tensor] | None = None  # A few of the values that its first plain copy wrote.


class History(_python_dispatch.TorchDispatchMode):
    """It changes no value. What it cannot see, such as a Triton kernel's work, has no history."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reads: defaultdict[str, set[View]] = defaultdict(set)  # By the name in the checkpoint.
        self.exits: set[str] = set()  # The checkpoint's tensors from which values have reached Python.
        self.exchanged: set[str] = set()  # Those from which values have reached other ranks.
        self.pooled: set[frozenset[str]] = set()  # Each went into one reduction over a tensor's outermost axis.
        self.is_broken = False
        # While the checkpoint is read, every write is recorded in full, because signatures are made from those.
        # Post-processing needs less: only which of the checkpoint's tensors each value comes from.
        self.is_reading = True
        self._blank: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._memory: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = weakref.WeakKeyDictionary()
        self._number: tuple[object, str, frozenset[str]] | None = None  # The last that Python has read and not written.
        self._lock = threading.RLock()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A mode belongs to one thread, and SGLang's DeepSeek loads on a pool."""
        submit, loader = ThreadPoolExecutor.submit, threading.get_ident()

        def watched(task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            _python_dispatch._push_mode(self)
            try:
                return task(*args, **kwargs)
            finally:
                _python_dispatch._pop_mode()

        def submit_watched(pool: ThreadPoolExecutor, /, *call: Any, **kwargs: Any) -> Future[Any]:
            is_ours = threading.get_ident() == loader and self in _python_dispatch._get_current_dispatch_mode_stack()
            return submit(pool, watched, *call, **kwargs) if is_ours else submit(pool, *call, **kwargs)

        ThreadPoolExecutor.submit = submit_watched  # type: ignore[method-assign, assignment]
        try:
            with self:
                yield
        finally:
            ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]

    def give(self, name: str, tensor: torch.Tensor, filler: torch.Tensor | None = None) -> None:
        """A plain copy of a tensor that has a `filler` writes that one value, and so does not touch its pages."""
        for storage in storages([tensor]) if type(tensor) is torch.Tensor and tensor.is_contiguous() else ():
            start = int(tensor.storage_offset()) * tensor.element_size()
            with self._lock:
                if not (known := self._memory.get(storage)) or not known.given or known.given.name != name:
                    self._memory[storage] = Memory(_Given(name, start, start + tensor.nbytes, filler), names={name})

    def of(self, tensor: torch.Tensor) -> Memory | None:
        return next((self._memory.get(storage) for storage in storages([tensor])), None)

    def is_blank(self, tensor: torch.Tensor) -> bool:
        """Whether we saw it allocated and never written, so that whatever it holds was put there unseen."""
        return not self.of(tensor) and any(storage in self._blank for storage in storages([tensor]))

    def _names_in(self, tensor: torch.Tensor) -> set[str]:
        """The checkpoint's tensors that these very bytes depend on. Other rows of the storage do not count."""
        if not (memory := self.of(tensor)):
            return set()
        low, high = View.of(tensor).in_bytes()
        if memory.given or high - low >= tensor.untyped_storage().nbytes():
            return memory.names
        return set().union(
            *(w.names for w, (a, b) in zip(memory.writes, memory.extents, strict=True) if a < high and low < b)
        )

    def read(self, tensor: torch.Tensor) -> str:
        """Names the tensor's value."""
        if not (memory := self.of(tensor)):
            # It may be an index that differs between ranks, or hold values that have come through Python.
            has_values = self.is_reading and tensor.numel() and next(storages([tensor]), None) is not None
            values = bytes_of(tensor.detach().clone(memory_format=torch.contiguous_format)) if has_values else None
            return f"{tensor.dtype}{list(tensor.shape)}{'' if values is None else digest_of(values)}"
        if not memory.given:
            return f"{memory.state:x}{View.of(tensor)}"
        view = self._view_of_given(tensor, memory.given)
        return f"{memory.given.name}{memory.state:x}{view or secrets.token_hex()}"

    def _view_of_given(self, tensor: torch.Tensor, given: _Given) -> View | None:
        """None if it is of some other tensor in the same storage."""
        view = View.of(tensor, given.start)
        if view.offset < 0 or (tensor.numel() and view.end * tensor.element_size() > given.end - given.start):
            return None
        self.reads[given.name].add(view)
        return view

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if only_views(func):
            return func(*args, **kwargs)
        if func is torch.ops.aten.copy_.default and (memory := self.of(args[1])) and memory.given and not memory.writes:
            filler = memory.given.filler
            source = args[1] if filler is None else filler.to(args[0].device).expand(args[1].shape)
            result = func(args[0], source, *args[2:], **kwargs)
            self.safely(self._note_copy, args[0], args[1], memory.given)
        else:
            result = func(*args, **kwargs)
            self.safely(self._note, func, args, kwargs, result)
        return result

    def safely(self, note: Callable[..., None], *args: Any) -> None:
        try:
            with self._lock:
                note(*args)
        except Exception:  # This runs inside the engine's own load, which a bug of ours must not end.
            if not self.is_broken:
                log.exception("unexpected failure, so these weights are not shared with other layouts")
            self.is_broken = True

    def _note_copy(self, into: torch.Tensor, source: torch.Tensor, given: _Given) -> None:
        view = self._view_of_given(source, given)
        is_plain = view is not None and view.shape == View.of(into).shape
        memory = self._write(into, (given.name, view) if view and is_plain else self.read(source), {given.name})
        if memory and is_plain and not memory.sample and given.filler is None:
            memory.sample = View.of(into), sample_of(source.squeeze())

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs, results = list(tensors_in([*args, *kwargs.values()])), list(tensors_in([result]))
        changed = [] if torch.Tag.inplace_view in func.tags else written(func, args, kwargs)
        name = func.__name__.partition(".")[0]
        if name in ("copy_", "fill_", "zero_"):  # They do not read what they overwrite.
            inputs, args = inputs[1:], args[1:]
        elif "empty" in name:
            self._blank.update(storages(results))
            return
        elif name.endswith("_like") or name.startswith("new_"):
            return
        known = [memory for tensor in inputs if (memory := self.of(tensor))]
        aliased = set(storages(inputs + changed))
        fresh = [tensor for tensor in results if not aliased.issuperset(storages([tensor]))]
        if known and _COLLECTIVE.search(str(func)):
            self.exchanged.update(*(memory.names for memory in known))
        if not changed and not (known and (fresh or not results)):
            return
        names = frozenset[str]().union(*map(self._names_in, inputs))
        if _REDUCTIONS.fullmatch(name) and inputs and _reduces_outermost_axis(func, args, kwargs):
            self.pooled.add(names)
        value = xxhash.xxh3_128_hexdigest(f"{func}{self._text([*args, *sorted(kwargs.items())])}".encode())
        if name == "fill_" and not inputs and self._number and self._number[0] == args[0]:
            (_, value, names), self._number = self._number, None
        elif not results and not changed:
            self._number = result, value, names
            self.exits.update(() if isinstance(result, bool) else names)
        for number, tensor in enumerate(changed + fresh):
            self._write(tensor, f"{value}/{number}", names)

    def _text(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self.read(value)
        if isinstance(value, list | tuple):
            return f"({', '.join(map(self._text, value))})"
        return value.type if isinstance(value, torch.device) else repr(value)

    def _write(self, into: torch.Tensor, value: str | tuple[str, View], names: Any) -> Memory | None:
        memory = None
        for storage in storages([into]) if into.numel() else ():
            memory = self._memory.setdefault(storage, Memory())
            memory.writes.append(write := Write(View.of(into), value, frozenset(names)))
            memory.extents.append(write.into.in_bytes())
            memory.names |= write.names
            memory.state += xxhash.xxh3_128_intdigest(f"{write.into}{value}".encode())
        return memory


class Exits(TorchFunctionMode):
    """Tells a history of the reads that it cannot see."""

    def __init__(self, history: History) -> None:
        self._history = history

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        memory = self._history.of(args[0]) if name in _EXITS else None
        if memory and (memory.given or name != "data_ptr"):  # A model asks for its own addresses to compare them.
            self._history.read(args[0])
            self._history.exits |= memory.names
        return func(*args, **kwargs or {})


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    steps = tuple(slice(None, None, length // _SAMPLES_PER_AXIS + 1) for length in tensor.shape)
    return tensor[steps].clone(memory_format=torch.contiguous_format)


def _reduces_outermost_axis(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Experts lie along that axis, so the result may depend on which of them a rank holds."""
    values = named_arguments(func, args, kwargs)
    tensor, axes = args[0], values.get("dim")
    if "other" in values or not tensor.ndim:  # That is `max` or `min` of two tensors.
        return False
    axes = [axes] if isinstance(axes, int) else axes or range(tensor.ndim)
    outermost = max(range(tensor.ndim), key=lambda axis: (axis == 0 or tensor.shape[axis] > 1) * tensor.stride(axis))
    return any(axis % tensor.ndim == outermost for axis in axes)
