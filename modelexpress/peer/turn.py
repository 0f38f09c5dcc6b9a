"""A replica's side of the claim on the storage load."""

import contextlib
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from modelexpress.errors import RegistryError
from modelexpress.registry.client import Connection
from modelexpress.settings import Settings
from modelexpress.swarm.claim import RENEW_SECONDS
from modelexpress.swarm.timing import sync_delay
from modelexpress.wire.swarm_pb2 import ClaimRequest, ClaimResponse

log = logging.getLogger(__name__)

# A source may also appear without ending a claim, so a waiter looks for one this often.
_LOOK_SECONDS = 2
# While a known holder is at work, a registry restart is no reason to start a second storage load.
_OUTAGE_SECONDS = 4
# An idle process's own threads stay well below these.
_BUSY_CPU_SHARE = 0.05
_BUSY_BYTES = 256 << 10


class Turn:
    def __init__(self, registry: Connection, settings: Settings, source_id: str, owner: str) -> None:
        self.scope = ""
        self._registry, self._settings, self._source_id, self._owner = registry, settings, source_id, owner
        self._waiting_for = ""
        self._waiting_since: float | None = None

    def wait(self, *, can_load: bool) -> str:
        """Returns "ours", "look" (for sources again), "alone" (nobody is loading for us) or "overdue"."""
        started = answered_at = time.monotonic()
        while True:
            try:
                answer = self._call(ClaimRequest.TAKE if can_load else ClaimRequest.WATCH)
                answered_at = time.monotonic()
            except RegistryError:
                if not self._waiting_for or time.monotonic() - answered_at > _OUTAGE_SECONDS:
                    return "alone"
                time.sleep(0.1)
                continue
            waited_for, self._waiting_for = self._waiting_for, answer.holder
            if answer.holder == self._owner:
                self._waiting_for = ""
                return "ours"
            if not answer.holder:
                return "look" if waited_for else "alone"
            if self._waiting_since is None:
                self._waiting_since = started
                log.info("waiting for %s, which is reading %s from storage", answer.holder, self._source_id)
            waited = time.monotonic() - self._waiting_since
            if waited > self._settings.wait_timeout:
                return "overdue"
            if time.monotonic() - started > _LOOK_SECONDS:
                return "look"
            time.sleep(sync_delay(waited / 10))

    @contextlib.contextmanager
    def renewing(self) -> Iterator[None]:
        """Every rank renews while its process is at work: one may download while the rest wait for its lock."""
        done = threading.Event()

        def renew() -> None:
            worked_at, before = time.monotonic(), _work_done()
            while not done.wait(RENEW_SECONDS):
                now, after = time.monotonic(), _work_done()
                if after[0] - before[0] > _BUSY_CPU_SHARE * RENEW_SECONDS or after[1] - before[1] > _BUSY_BYTES:
                    worked_at = now
                before = after
                if now - worked_at < self._settings.storage_stall_timeout:
                    with contextlib.suppress(RegistryError):
                        self._call(ClaimRequest.TAKE)

        thread = threading.Thread(target=renew, name="mx-claim", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(self._registry.patience)

    def release(self, *, abandon: bool = False) -> None:
        with contextlib.suppress(RegistryError):
            self._call(ClaimRequest.ABANDON if abandon else ClaimRequest.RELEASE)

    def _call(self, action: ClaimRequest.Action.ValueType) -> ClaimResponse:
        request = ClaimRequest(
            mx_source_id=self._source_id,
            scope=self.scope,
            owner=self._owner,
            action=action,
            waiting_for=self._waiting_for,
        )
        answer: ClaimResponse = self._registry.call_swarm("Claim", request) or ClaimResponse()
        return answer


def _work_done() -> tuple[float, int]:
    """CPU seconds and bytes of I/O. No loader reports progress, but one that hangs uses neither."""
    times = os.times()
    try:
        counters = re.findall(r"^(?:[rw]char|read_bytes): (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)
    except OSError:
        counters = []
    return times.user + times.system, sum(map(int, counters))
