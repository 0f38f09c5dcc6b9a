"""Stand-ins for a checkpoint's tensors, which let an engine's own loading code do the resharding.

Views of a stand-in cost nothing. Any other operation reads the elements that its views have selected: a `Trace`
notes which those are, and a `Replay` supplies them.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from modelexpress.errors import RefitError
from modelexpress.model.build.operations import written
from modelexpress.model.device.accelerator import HOST
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box
from modelexpress.parts.slices import Form
from modelexpress.refit.receiver.blocks import Blocks

_Arguments = tuple[Any, ...]


class Deferred(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _reader: "Trace | Replay"
    _origin: str | None  # None for what a trace has computed from stand-ins.
    _meta: torch.Tensor

    @staticmethod
    def __new__(cls, reader: "Trace | Replay", origin: str | None, meta: torch.Tensor) -> "Deferred":
        self = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        self._reader, self._origin, self._meta = reader, origin, meta
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self._origin}, {list(self.shape)})"

    def tolist(self) -> Any:
        return self._reader.value(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._reader.value(self).numpy()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: _Arguments = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, role = kwargs or {}, _role(func)
        if role == "composite":
            return func.decompose(*args, **kwargs)
        if role == "view":
            return args[0]._viewed(func(args[0]._meta, *args[1:], **kwargs))
        first = next(leaf for leaf in _leaves(args, kwargs) if isinstance(leaf, Deferred))
        if role == "reshapes in place":
            raise RefitError(f"the engine reshapes {first._origin} in place, with {func}, which a refit cannot follow")
        return first._reader.run(func, args, kwargs)

    def _viewed(self, meta: Any) -> Any:
        if not isinstance(meta, torch.Tensor):
            return list(map(self._viewed, meta))
        if self.is_inference() == torch.is_inference_mode_enabled():
            return Deferred(self._reader, self._origin, meta)
        with torch.inference_mode(self.is_inference()):
            return Deferred(self._reader, self._origin, meta)


@functools.cache
def _role(func: Any) -> str:
    """An install makes several calls for each tensor, while the engine is paused."""
    if torch.Tag.inplace_view in func.tags:
        return "reshapes in place"
    if not func.is_view or func is torch.ops.aten.view.dtype:
        return "reads"
    # Under inference mode, operations such as reshape arrive before it is decided whether they copy.
    return "composite" if func._can_decompose() else "view"


def _leaves(args: _Arguments, kwargs: Mapping[str, Any]) -> Iterator[Any]:
    yield from args
    yield from tree_leaves((args, kwargs))


def origins(args: _Arguments) -> list[str]:
    """The checkpoint's tensors that an operation reads directly."""
    return [leaf._origin for leaf in tree_leaves(args) if isinstance(leaf, Deferred) and leaf._origin]


def rows_at_hand(tensor: torch.Tensor) -> Sequence[int]:
    """Of one of a version's tensors: the rows of which something has been pulled, or all while we plan."""
    if isinstance(tensor, Deferred) and isinstance(tensor._reader, Replay):
        return tensor._reader.blocks(name := str(tensor._origin)).rows(name)
    return range(len(tensor))


def footprint(shape: tuple[int, ...], view: torch.Tensor) -> tuple[Box, tuple[int, ...], int]:
    return boxes.footprint(shape, view.shape, view.stride(), int(view.storage_offset()))


def _stand_in(reader: "Trace | Replay", name: str, form: Form) -> torch.Tensor:
    return Deferred(reader, name, torch.empty(form.shape, dtype=form.dtype, device="meta"))


class Trace:
    """Nothing that comes from its tensors is written anywhere, except single numbers, which read as 1."""

    def __init__(self, forms: Mapping[str, Form]) -> None:
        self._forms = forms
        self._reads: defaultdict[str, list[Box]] = defaultdict(list)
        self._computed_with: set[str | None] = set()
        self.tensors = [(name, _stand_in(self, name, form)) for name, form in forms.items()]

    def only_copied(self) -> set[str]:
        """The tensors that the engine does nothing with but copy from, so that it neither keeps nor edits them."""
        return self._reads.keys() - self._computed_with

    def needs(self) -> dict[str, list[Box]]:
        return {name: boxes.union(self._reads[name]) for name in self._forms if name in self._reads}

    def _note(self, tensor: Deferred, *, whole: bool = False) -> None:
        if tensor._origin is not None and tensor.numel():
            shape = self._forms[tensor._origin].shape
            self._reads[tensor._origin].append(boxes.whole(shape) if whole else footprint(shape, tensor._meta)[0])

    def value(self, tensor: Deferred) -> torch.Tensor:
        self._note(tensor)
        self._computed_with.add(tensor._origin)
        return torch.ones((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    @functools.cached_property
    def _scaled_layers(self) -> set[str]:
        paths = (name.split(".") for name in self._forms if "scale" in name)
        return {".".join(path[:end]) for path in paths for end in range(1, len(path))}

    def _refuse_wrong_conversion(self, name: str, into: torch.dtype) -> None:
        """Quantised codes and rounded indexes have the right names and shapes, and a copy would convert them."""
        dtype = self._forms[name].dtype
        if dtype in (torch.bfloat16, torch.float16) and into in (torch.int32, torch.int64):
            raise RefitError(f"{name} is {dtype}, which rounds the whole numbers that it should hold. Do not cast it.")
        is_widened = dtype.itemsize == 1 < into.itemsize and into.is_floating_point
        if is_widened and name.endswith(".weight") and name.removesuffix(".weight") not in self._scaled_layers:
            raise RefitError(f"{name} is {dtype} with no scale, and the engine holds it as {into}. Dequantise it.")

    def run(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        tree_map_only(Deferred, self._note, (args, kwargs))
        if func is not torch.ops.aten.copy_.default or isinstance(args[0], Deferred):
            self._computed_with.update(origins((args, kwargs)))
        elif args[1]._origin:
            self._refuse_wrong_conversion(args[1]._origin, args[0].dtype)
        if changed := written(func, args, kwargs):
            tree_map_only(Deferred, lambda tensor: self._note(tensor, whole=True), changed)
            return changed[0] if func._schema.returns else None
        if not any("Tensor" in str(result.type) for result in func._schema.returns):
            args, kwargs = tree_map_only(Deferred, self.value, (args, kwargs))
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        results = func(*args, **{key: "meta" if key == "device" else value for key, value in kwargs.items()})
        return tree_map_only(torch.Tensor, lambda meta: Deferred(self, None, meta), results)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._meta if isinstance(tensor, Deferred) else tensor.to("meta")


class Replay:
    """Nothing that the engine keeps or edits is the memory that the next version lands in: of those it gets copies."""

    def __init__(
        self, forms: Mapping[str, Form], blocks: Blocks, names: Iterable[str], only_copied: Container[str] = ()
    ) -> None:
        self._forms = forms
        self._blocks: Blocks | None = blocks
        self._edited: dict[str, torch.Tensor] = {}
        self.tensors = [(name, self._tensor(name, blocks, name in only_copied)) for name in names]

    def _tensor(self, name: str, blocks: Blocks, is_only_copied: bool) -> torch.Tensor:
        """A stand-in costs Python calls while the engine is paused, so a whole block goes as it is where it can."""
        whole = blocks.whole(name, self._forms[name].shape) if is_only_copied else None
        return _stand_in(self, name, self._forms[name]) if whole is None else whole

    def close(self) -> None:
        self._blocks, self._edited, self.tensors = None, {}, []

    def blocks(self, name: str) -> Blocks:
        if self._blocks is None:
            raise RefitError(f"the engine read {name} after the update had ended")
        return self._blocks

    def read(self, name: str, box: Box, device: torch.device = HOST) -> torch.Tensor:
        into = torch.empty(boxes.shape_of(box), dtype=self._forms[name].dtype, device=device)
        return self.blocks(name).fill(into, name, box)

    def value(self, tensor: Deferred) -> torch.Tensor:
        name, meta = str(tensor._origin), tensor._meta
        if not meta.numel():
            return torch.empty_like(meta, device="cpu")
        if name in self._edited:
            return self._edited[name].as_strided(meta.shape, meta.stride(), meta.storage_offset())
        box, stride, offset = footprint(self._forms[name].shape, meta)
        return self.read(name, box).as_strided(meta.shape, stride, offset)

    def run(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.aten.copy_.default and self._copy(*args[:2]):
            return args[0]
        changed = written(func, args, kwargs)
        for name in {str(t._origin) for t in changed if isinstance(t, Deferred) and t.numel()} - self._edited.keys():
            self._edited[name] = self.read(name, boxes.whole(self._forms[name].shape))
        args, kwargs = tree_map_only(Deferred, self.value, (args, kwargs))
        result = func(*args, **kwargs)
        return changed[0] if changed and func._schema.returns else result

    def _copy(self, into: torch.Tensor, tensor: Deferred) -> bool:
        """Does the usual copy, of a plain block, with no copy in between."""
        if isinstance(into, Deferred):
            return False
        if into.is_meta or not tensor._meta.numel():
            return True
        name, meta = str(tensor._origin), tensor._meta
        box = _plain_block(self._forms[name].shape, meta.shape, meta.stride(), meta.storage_offset())
        if box is None or into.shape != meta.shape or name in self._edited:
            return False
        shape = boxes.shape_of(box)
        self.blocks(name).fill(into if into.shape == shape else into.view(shape), name, box)
        return True


@functools.lru_cache(maxsize=1 << 14)
def _plain_block(whole: tuple[int, ...], size: tuple[int, ...], stride: tuple[int, ...], offset: int) -> Box | None:
    """The block that a view is, element for element, but for dimensions of length 1. None if it is no such block."""
    box, stride_in_box, _ = boxes.footprint(whole, size, stride, offset)
    in_order = torch.empty_strided(size, stride_in_box, device="meta").is_contiguous()
    return box if in_order and [n for n in size if n != 1] == [len(side) for side in box if len(side) != 1] else None
