"""An engine kills its ranks within seconds of SIGTERM, so the process that would kill them drains them first."""

import contextlib
from collections.abc import Callable, Iterable

from modelexpress.engines.boundary import attempt
from modelexpress.errors import ModelExpressError
from modelexpress.processes import family
from modelexpress.serve.drain import drain_processes
from modelexpress.settings import Settings


def drain_ranks(parents: Callable[[], Iterable[int]]) -> None:
    """Drains those processes and their descendants. Each rank logs how that went, and nothing here stops a shutdown."""

    def drain() -> None:
        drain_processes(Settings().drain_timeout, {pid for parent in parents() for pid in family(parent)})

    with contextlib.suppress(ModelExpressError):
        attempt(drain)
