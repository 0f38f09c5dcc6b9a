"""Reaches into an engine, where it has no public hook."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple

_WRAPPED = "_modelexpress_wrapped"

Arguments = dict[str, Any]
Hook = Callable[[Arguments], None]
# For each method of a class: what runs before it, and what runs after it succeeds.
Hooks = Mapping[str, tuple[Hook | None, Hook | None]]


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


def install(owner: type, hooks: Hooks) -> None:
    for name, (before, after) in hooks.items():
        setattr(owner, name, wrapped(getattr(owner, name), before, after))


def surround(owner: object, name: str, context: Callable[[Arguments], contextlib.AbstractContextManager[None]]) -> None:
    """Every later call of the owner's function runs inside the context."""
    function = getattr(owner, name)
    if not hasattr(function, _WRAPPED):
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with context(signature.bind(*args, **kwargs).arguments):
                return function(*args, **kwargs)

        setattr(wrapper, _WRAPPED, True)
        setattr(owner, name, wrapper)


def wrapped(method: Any, before: Hook | None, after: Hook | None) -> Any:
    """A method that is already wrapped stays as it is, so hooks may be installed any number of times."""
    if hasattr(method, _WRAPPED):
        return method
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if before:
            before(bound.arguments)
        result = method(*args, **kwargs)
        if after:
            after(bound.arguments)
        return result

    setattr(wrapper, _WRAPPED, True)
    return wrapper
