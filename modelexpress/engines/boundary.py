"""The one broad catch: a bug of ours must not keep an engine from starting."""

import logging
from collections.abc import Callable
from typing import TypeVar

from modelexpress.errors import LoadError, ModelExpressError

log = logging.getLogger(__name__)

T = TypeVar("T")


def attempt(step: Callable[[], T]) -> T:
    """Runs `step`, and raises nothing but our own errors."""
    try:
        return step()
    except ModelExpressError:
        raise
    except Exception as error:
        log.exception("unexpected failure")
        raise LoadError(f"unexpected {type(error).__name__}: {error}") from None
