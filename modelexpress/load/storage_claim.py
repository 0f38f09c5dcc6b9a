"""A replica's side of the claim on the storage load."""

import contextlib
import logging
import math
import threading
import time

from modelexpress.errors import RegistryError
from modelexpress.load.activity import work_done
from modelexpress.serve.worker import Worker
from modelexpress.swarm.claim import RENEW_SECONDS
from modelexpress.swarm.timing import sync_delay
from modelexpress.text import plain
from modelexpress.wire.swarm_pb2 import ClaimRequest, ClaimResponse

log = logging.getLogger(__name__)

# A source may also appear without ending a claim, so a waiter looks for one this often.
_LOOK_SECONDS = 2
_RECOVERY_PAUSE_SECONDS = 0.25
# An idle process's own threads stay well below these.
_BUSY_CPU_SHARE = 0.05
_BUSY_BYTES = 256 << 10


class StorageClaim:
    def __init__(self, worker: Worker, source_id: str, owner: str, is_leader: bool) -> None:
        """`owner` names the replica. Each of its ranks has one of these, and the leader speaks for them all."""
        self.is_ours = self.is_waiting = False
        self._is_leader = is_leader
        self._renewal = contextlib.ExitStack()
        self._scope = ""
        self._created = time.monotonic()
        self._watch_until = 0.0
        self._worker, self._registry, self._settings = worker, worker.registry, worker.settings
        self._source_id, self._owner = source_id, owner
        self._limit = math.inf if worker.settings.wait_timeout is None else worker.settings.wait_timeout
        self._waiting_for = ""
        self._waiting_since: float | None = None

    def follow(self, scope: str, answer: str) -> None:
        """Tells every rank what the leader's `wait` has learnt."""
        self._scope, self.is_ours, self.is_waiting = scope, answer == "ours", answer == "look"

    def wait(self, scope: str, *, can_load: bool) -> str:
        """Returns "ours", "look" (for sources again), "alone" (nobody is loading for us) or "overdue"."""
        if scope != self._scope:
            self._scope, self._waiting_for = scope, ""
        started = answered_at = time.monotonic()
        # While a known holder is at work, a restart of the registry or its store is no reason for a second load.
        longest_outage = min(self._settings.storage_stall_timeout, self._limit)
        while True:
            self._worker.require_open()
            try:
                answer = self._call(ClaimRequest.TAKE if can_load else ClaimRequest.WATCH)
                answered_at = time.monotonic()
            except RegistryError:
                if not self._waiting_for or time.monotonic() - answered_at > longest_outage:
                    return "alone"
                time.sleep(0.1)
                continue
            if answer.recovering and time.monotonic() - self._created < self._limit:
                time.sleep(_RECOVERY_PAUSE_SECONDS)
                return "look"
            waited_for, self._waiting_for = self._waiting_for, answer.holder
            if answer.holder == self._owner:
                self._waiting_for = ""
                return "ours"
            if not answer.holder:
                # After a holder dies, a worker with no storage gives another replica time to take over.
                if waited_for and not can_load:
                    self._watch_until = answered_at + _LOOK_SECONDS
                elif answered_at < self._watch_until:
                    time.sleep(0.1)
                return "look" if waited_for or answered_at < self._watch_until else "alone"
            if self._waiting_since is None:
                self._waiting_since = started
                log.info("waiting for %s, which is reading %s from storage", plain(answer.holder), self._source_id)
            waited = time.monotonic() - self._waiting_since
            if waited > self._limit:
                return "overdue"
            if time.monotonic() - started > _LOOK_SECONDS:
                return "look"
            time.sleep(sync_delay(waited / 10))

    def start_renewing(self) -> None:
        """Every rank renews while its process is at work: one may download while the rest wait for its lock."""
        done, self._waiting_for = threading.Event(), self._owner

        def renew() -> None:
            worked_at, before = time.monotonic(), work_done()
            while not done.is_set():
                now, after = time.monotonic(), work_done()
                if after[0] - before[0] > _BUSY_CPU_SHARE * RENEW_SECONDS or after[1] - before[1] > _BUSY_BYTES:
                    worked_at = now
                before = after
                if now - worked_at < self._settings.storage_stall_timeout:
                    with contextlib.suppress(RegistryError):
                        self._call(ClaimRequest.TAKE)
                done.wait(RENEW_SECONDS)

        thread = threading.Thread(target=renew, name="mx-claim", daemon=True)
        thread.start()
        self._renewal.callback(thread.join, self._registry.patience)
        self._renewal.callback(done.set)

    def stop_renewing(self) -> None:
        self._renewal.close()

    def release(self, *, abandon: bool = False) -> None:
        """Does nothing unless the claim is ours. To `abandon` it sends all waiters to storage at once."""
        self.stop_renewing()
        was_ours, self.is_ours = self.is_ours, False
        if was_ours and self._is_leader:
            with contextlib.suppress(RegistryError):
                self._call(ClaimRequest.ABANDON if abandon else ClaimRequest.RELEASE)

    def _call(self, action: ClaimRequest.Action.ValueType) -> ClaimResponse:
        request = ClaimRequest(
            mx_source_id=self._source_id,
            scope=self._scope,
            owner=self._owner,
            action=action,
            waiting_for=self._waiting_for,
        )
        answer: ClaimResponse = self._registry.call_swarm("Claim", request) or ClaimResponse()
        return answer
