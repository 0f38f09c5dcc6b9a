"""What a model's tensors held when it had read its checkpoint, before post-processing."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from modelexpress.errors import ModelExpressError
from modelexpress.model.build.outline import Outline, recording
from modelexpress.model.build.untouched import by_storage, bytes_of, digests
from modelexpress.model.contents import ModelContents, Scope
from modelexpress.model.weights import Weights
from modelexpress.parts.history import History, Memory, View, Write, sample_of
from modelexpress.parts.slices import lasting_copies

# A larger tensor that a load was not seen to write is not taken for a constant.
_LARGEST_CONSTANT = 1 << 20


class Loaded(NamedTuple):
    """One storage."""

    names: list[str]  # The first is a state dict's, if any is.
    view: View
    value: str  # Empty if nothing explains what it holds.
    writes: list[Write]
    sources: frozenset[str]  # The checkpoint's tensors that it depends on.
    digest: bytes = b""  # Set if its plain copies were still in place at the end of the reading.


class Reading:
    """Made when the model has been constructed."""

    def __init__(self, model: nn.Module, scope: Scope, *, has_values: bool = True) -> None:
        """Without real values there is nothing to reshard from, which saves a pass over the memory."""
        self.history = History()
        self.outline: Outline = []
        self.exits = frozenset[str]()  # Those of the history, before post-processing adds its own.
        self.loaded: list[Loaded] = []
        self._model, self._scope, self._has_values = model, scope, has_values
        contents = ModelContents(model, scope)
        tensors = {name: t for views in by_storage(contents.tensors).values() for name, t in views.items()}
        small = [name for name in contents.checkpointed & tensors.keys() if _size(tensors[name]) <= _LARGEST_CONSTANT]
        self._as_constructed = digests(tensors, small)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Wraps whatever calls the model's `load_weights`."""
        return recording(self._model, self.outline, self._one_call, self.history.give)

    @contextlib.contextmanager
    def _one_call(self) -> Iterator[None]:
        with self.history.watching():
            yield
        self.loaded = []
        self.history.safely(self._examine_if_possible)

    def _examine_if_possible(self) -> None:
        """A model that cannot be examined still loads, and discovery then says why it is not shared."""
        with contextlib.suppress(ModelExpressError):
            self._examine(ModelContents(self._model, self._scope))

    def _examine(self, contents: ModelContents) -> None:
        loaded, copied = [], {}
        for views in by_storage(contents.tensors).values():
            names = sorted(views, key=lambda name: (name not in contents.checkpointed, name))
            tensor, name = views[names[0]], names[0]
            memory = self.history.of(tensor)
            if memory and tensor.numel():
                value, sources = self.history.read(tensor), frozenset(memory.names)
                loaded.append(Loaded(names, View.of(tensor), value, list(memory.writes), sources))
                if self._has_values and lasting_copies(memory.writes) and _still_holds_sample(tensor, memory):
                    copied[name] = tensor
            elif name in contents.checkpointed and tensor.numel():
                before = self._as_constructed.get(name)
                is_constant = before is not None and digests(views, [name])[name] == before
                # A parameter that the checkpoint lacks may never have been initialised.
                value = "unwritten" if isinstance(tensor, nn.Parameter) else f"constant {before}"
                loaded.append(Loaded(names, View.of(tensor), value if is_constant else "", [], frozenset()))
        found = storage_digests(copied)
        self.loaded = [entry._replace(digest=found.get(entry.names[0], b"")) for entry in loaded]


def by_row(entry: Loaded, slots: int) -> list[list[Write]]:
    """For each slot of a tensor of experts, its writes as if it were the first."""
    rows: list[list[Write]] = [[] for _ in range(slots)]
    whole = entry.view
    length = math.prod(whole.shape) // slots
    has_rows = whole.offset == 0 and whole.end == length * slots and (slots == 1 or whole.stride[:1] == (length,))
    for write in entry.writes:
        into, value = write.into, write.value
        first = into.offset // max(length, 1)
        if not has_rows or into.dtype != whole.dtype:
            split = []
        elif into.end <= (first + 1) * length:
            split = [write]
        elif into.stride[0] == length and into.row(0).end <= (first + 1) * length and not isinstance(value, str):
            split = [Write(into.row(n), (value[0], value[1].row(n)), write.names) for n in range(into.shape[0])]
        else:
            split = []
        for slot, one in enumerate(split, first):
            rows[slot].append(one._replace(into=one.into._replace(offset=one.into.offset - slot * length)))
        if not split:  # It may have mixed the rows, so each is the same only in the same slot of the same tensor.
            for slot, row in enumerate(rows):
                row.append(Write(whole._replace(offset=0), f"slot {slot} of {into}{value}", write.names))
    return rows


def storage_digests(tensors: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
    """Of each one's whole storage, taken where it lies."""
    store = Weights({name: bytes_of(tensor) for name, tensor in tensors.items()}, {}, apart=True)
    manifest, spans = store.take_manifest(), store.layout.views[:, 1].tolist()
    return {
        name: b"".join(manifest[piece] for piece in store.pieces.parts[span])
        for name, span in zip(store.layout.names, spans, strict=True)
    }


def _size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _still_holds_sample(tensor: torch.Tensor, memory: Memory) -> bool:
    """A kernel that no mode can see may have converted the tensor in place."""
    if not memory.sample or memory.sample[0].dtype != tensor.dtype:
        return False
    (_, offset, shape, stride), written = memory.sample
    now = sample_of(tensor.detach().as_strided(shape, stride, offset)).cpu()
    return torch.equal(bytes_of(now), bytes_of(written.to("cpu", now.dtype)))
