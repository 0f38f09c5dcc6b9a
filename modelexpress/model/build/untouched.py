"""Finds the tensors that owe nothing to a checkpoint, such as rotary tables and scratch space.

A target's constructor makes its own, so they are not sent, and serving may change them.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
import xxhash

from modelexpress.model.contents import ModelContents

_STEP = 64 << 20


class Untouched:
    """Made before loading begins."""

    def __init__(self, contents: ModelContents) -> None:
        self._before = []
        for views in by_storage(contents.tensors).values():
            if not views.keys() & contents.checkpointed:
                memory = bytes_of(next(iter(views.values())))
                self._before.append((memory, _places(views), digest_of(memory), _trap_writes(memory)))

    def names(self, contents: ModelContents) -> frozenset[str]:
        """Once loading has ended. Memory counts only if every name that viewed it still does, and no other."""
        now, found = by_storage(contents.tensors), set[str]()
        for memory, places, digest, is_trapped in self._before:
            was_written = is_trapped and not torch._C._is_cow_tensor(memory)  # type: ignore[attr-defined]
            memory.data_ptr()  # This clears the copy-on-write mark. The clone is gone, so nothing is copied.
            if not was_written and _places(now.get(_storage_id(memory), {})) == places and digest_of(memory) == digest:
                found.update(places)
        self._before.clear()
        return frozenset(found)


def _trap_writes(memory: torch.Tensor) -> bool:
    """A digest misses a write of the bytes that were there by chance, as in memory that `torch.empty` reuses.

    Torch marks a lazily cloned storage as copy-on-write, and clears the mark when any thread asks for write access.
    """
    with contextlib.suppress(RuntimeError):  # Some allocators do not allow it.
        if memory.untyped_storage().resizable():  # Torch only borrows other memory, such as a communicator's.
            torch._lazy_clone(memory)
            return True
    return False


def _storage_id(tensor: torch.Tensor) -> int:
    """Borrowed memory gets a new storage each time that a NumPy array is discovered, so it is known by its address."""
    storage = tensor.untyped_storage()
    return storage._cdata if storage.resizable() else storage.data_ptr()


def by_storage(tensors: Mapping[str, torch.Tensor]) -> dict[int, dict[str, torch.Tensor]]:
    groups: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.layout == torch.strided and not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
            groups[_storage_id(tensor)][name] = tensor
    return groups


def _places(views: Mapping[str, torch.Tensor]) -> dict[str, object]:
    return {name: (t.dtype, t.shape, t.stride(), t.storage_offset()) for name, t in views.items()}


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def digest_of(memory: torch.Tensor) -> int:
    digest = xxhash.xxh3_128()
    for step in memory.split(_STEP):
        digest.update(step.to("cpu", copy=True).numpy())
    return digest.intdigest()


def digests(tensors: Mapping[str, torch.Tensor], names: Collection[str]) -> dict[str, int]:
    """Of the memory behind each of these names. Many layers may name one table, which is read once."""
    found: dict[str, int] = {}
    for views in by_storage({name: tensors[name] for name in names if name in tensors}).values():
        found |= dict.fromkeys(views, digest_of(bytes_of(next(iter(views.values())))))
    return found
