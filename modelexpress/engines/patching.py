"""Reaches into an engine, where it has no public hook."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple


class PrivateName(NamedTuple):
    """A name that an engine may change in any release. A test looks for it in the source of `module`."""

    module: str
    name: str
    since: tuple[int, int] = (0, 0)
    until: tuple[int, int] = (99, 0)

    def imported(self) -> Any:
        return getattr(import_module(self.module), self.name)

    def of(self, owner: object) -> Any:
        return getattr(owner, self.name)


@contextlib.contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Raises AttributeError if the engine no longer has that name."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
