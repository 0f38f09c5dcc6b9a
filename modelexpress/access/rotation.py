"""Secrets in files, which are read again on each use."""

import logging
from collections.abc import Callable
from typing import Generic, TypeVar

from modelexpress.errors import SettingsError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Rotating(Generic[T]):
    """A file that is caught half written, or is gone, must neither open the door nor lock everyone out."""

    def __init__(self, read: Callable[[str, T | None], T]) -> None:
        self._read = read
        self._last_good: dict[str, T] = {}
        self._broken: set[str] = set()

    def __call__(self, path: str) -> T:
        try:
            self._last_good[path] = self._read(path, self._last_good.get(path))
            self._broken.discard(path)
        except SettingsError as error:
            if path not in self._last_good:
                raise
            if path not in self._broken:
                self._broken.add(path)
                log.warning("keeping what was last read: %s", error)
        return self._last_good[path]
