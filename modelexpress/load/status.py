"""Shows a load while it goes on: in the log, in a gauge, and to `modelexpress sources`."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from modelexpress.errors import RegistryError
from modelexpress.load.activity import usage
from modelexpress.registry.client.catalog import STATES, progress_text
from modelexpress.serve import metrics
from modelexpress.text import plain
from modelexpress.version import VERSION
from modelexpress.wire.swarm_pb2 import LoadStatus

if TYPE_CHECKING:
    from modelexpress.load.outcomes import Wanted
    from modelexpress.pull.loop import Pull

log = logging.getLogger(__name__)

# A load that ends sooner than this costs the registry no call.
_FIRST_REPORT_SECONDS = 0.5
_FIRST_LOG_SECONDS, _LOG_SECONDS = 10, 30
_FAREWELL_SECONDS = 0.5


class StartLimit(NamedTuple):
    """The time after which an engine ends its own start, however well the load is going."""

    seconds: float
    setting: str


class Status:
    def __init__(self, start_limit: StartLimit | None) -> None:
        self._start_limit, self._started = start_limit, time.monotonic()
        self._state: LoadStatus.State.ValueType = LoadStatus.ENDED
        self._measure: Callable[[], LoadStatus] = LoadStatus
        self._waiting_for = ""
        self._ended = threading.Event()

    def begin(self, wanted: "Wanted", name: str, owner: str) -> None:
        """Once the weights have been named. `owner` is the name that the replica uses for its claim."""
        self._enter(LoadStatus.WAITING, LoadStatus)
        replica, _, _ = owner.partition("@")
        self._fixed = LoadStatus(
            mx_source_id=wanted.identity.mx_source_id,
            model_name=wanted.identity.model_name,
            rank=wanted.rank,
            name=name,
            replica=replica,
            address=wanted.worker.server.endpoint,
            version=VERSION,
        )
        self._worker = wanted.worker
        threading.Thread(target=self._run, name="mx-status", daemon=True).start()

    def waiting(self, owner: str) -> None:
        """`owner` is empty while we wait for the registry."""
        replica = owner.partition("@")[0]
        if replica and replica != self._waiting_for:
            log.info("waiting for %s, which is reading %s from storage", plain(owner), self._fixed.mx_source_id)
            self._waiting_for = replica
        self._enter(LoadStatus.WAITING, lambda: LoadStatus(upstreams=[replica] if replica else []))

    def pulling(self, pull: "Pull") -> None:
        started, (first, total) = time.monotonic(), pull.bytes_done_and_total()

        def measure() -> LoadStatus:
            done, _ = pull.bytes_done_and_total()
            left = (time.monotonic() - started) * (total - done) / (done - first) if done > first else 0
            return LoadStatus(bytes=done, total_bytes=total, seconds_left=left, upstreams=pull.upstreams)

        self._enter(LoadStatus.PULLING, measure)

    def reading_storage(self) -> None:
        first = usage()

        def measure() -> LoadStatus:
            now = usage()
            return LoadStatus(bytes=max(now.read - first.read, now.received - first.received, 0))

        self._enter(LoadStatus.STORAGE, measure)

    def end(self) -> None:
        self._enter(LoadStatus.ENDED, LoadStatus)
        self._ended.set()

    def _enter(self, state: LoadStatus.State.ValueType, measure: Callable[[], LoadStatus]) -> None:
        for changed, step in ((self._state, -1), (state, 1)):
            if changed in STATES:
                metrics.LOADING[STATES[changed]].inc(step)
        self._state, self._measure = state, measure

    def _current(self) -> LoadStatus:
        status = self._measure()
        status.MergeFrom(self._fixed)
        status.state, status.seconds = self._state, time.monotonic() - self._started
        return status

    def _warn_of_start_limit(self, seconds: float) -> None:
        """Once, at half time: the engine's clock started before ours, and runs on while it compiles."""
        if (limit := self._start_limit) and seconds >= limit.seconds / 2:
            self._start_limit = None
            log.warning(
                "this load has taken %.0f s, and the engine ends a start that takes %g s in all. "
                "Raise %s above the time of two storage loads.",
                seconds,
                limit.seconds,
                limit.setting,
            )

    def _run(self) -> None:
        registry, delay, log_at, was_shown = self._worker.registry, _FIRST_REPORT_SECONDS, _FIRST_LOG_SECONDS, False
        while not self._ended.wait(delay) and not self._worker.is_closed:
            status, delay = self._current(), max(delay, 1)
            if status.seconds >= log_at:
                log_at += _LOG_SECONDS
                log.info("loading %s rank %d: %s.", status.mx_source_id, status.rank, progress_text(status))
            self._warn_of_start_limit(status.seconds)
            with contextlib.suppress(RegistryError):
                if answer := registry.call_swarm("ReportLoad", status):
                    delay, was_shown = min(max(answer.delay, 1), _LOG_SECONDS), True
        if was_shown and not self._worker.is_closed:
            with contextlib.suppress(RegistryError):
                registry.call_swarm("ReportLoad", self._current(), _FAREWELL_SECONDS)
