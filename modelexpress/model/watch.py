"""Notices when memory that is being shared is freed or moved, as FSDP and offloaders do."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from modelexpress.pieces.store import PieceStore

# Torch has no hook for a storage that moves. These are the methods through which Python code moves one.
_MOVING_METHODS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")
# A look takes about 0.2 microseconds a tensor, so this keeps it near a fifth of a percent of a core.
_TENSORS_A_SECOND = 10_000

_watches: set["MemoryWatch"] = set()
# A forked child, such as a data loader's, has memory of its own and none of our servers.
os.register_at_fork(after_in_child=_watches.clear)


class MemoryWatch:
    """Calls `on_loss` with a tensor's name: before its memory goes where Python code frees it, else soon after."""

    def __init__(
        self, weights: PieceStore, storages: list[torch.UntypedStorage], on_loss: Callable[[str], None]
    ) -> None:
        self._weights, self._storages, self._on_loss = weights, storages, on_loss
        self._wake, self._is_closed = threading.Event(), False
        _wrap_moving_methods()
        _watches.add(self)
        threading.Thread(target=self._poll, name="mx-memory", daemon=True).start()

    def is_intact(self) -> bool:
        """Does not wait for `on_loss`."""
        if moved := self._weights.moved():
            self._wake.set()
        return not moved

    def close(self) -> None:
        _watches.discard(self)
        self._is_closed = True
        self._wake.set()

    def before_moving(self, storage: torch.UntypedStorage) -> None:
        if name := self._names_by_storage.get(storage._cdata):
            self._on_loss(name)

    @functools.cached_property
    def _names_by_storage(self) -> dict[int, str]:
        pairs = zip(list(self._storages), self._weights.layout.names, strict=False)
        return {storage._cdata: name for storage, name in pairs}

    def _poll(self) -> None:
        while not self._is_closed:
            self._wake.wait(max(len(self._weights.layout.names) / _TENSORS_A_SECOND, 0.5))
            self._wake.clear()
            if not self._is_closed and (name := self._weights.moved()):
                self._on_loss(name)
                return


@functools.cache
def _wrap_moving_methods() -> None:
    for name in _MOVING_METHODS:
        setattr(torch.UntypedStorage, name, _announcing(getattr(torch.UntypedStorage, name), name == "resize_"))


def _announcing(method: Any, always_moves: bool) -> Any:
    @functools.wraps(method)
    def announcing(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if always_moves or not storage.is_shared():
            for watch in list(_watches):
                watch.before_moving(storage)
        return method(storage, *args, **kwargs)

    return announcing
