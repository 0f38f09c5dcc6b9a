"""Waits for, holds and ends a replica's claim on the storage load. `swarm/waiter.py` makes the decisions."""

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable

from modelexpress.errors import ModelExpressError, RegistryError
from modelexpress.load.activity import Activity, usage
from modelexpress.pull.peer_client import PeerClient
from modelexpress.serve.worker import Worker
from modelexpress.swarm.claim import RENEW_SECONDS
from modelexpress.swarm.timing import back_off, claim_delay, registry_patience, search_delay
from modelexpress.swarm.waiter import Next, Waiter
from modelexpress.wire.swarm_pb2 import ClaimRequest, ClaimResponse

# A waiter has time, and its short calls would never get through the queue of a registry that is only busy.
_LONGEST_CALL_SECONDS = 10


def owner_name(worker: Worker, name: str) -> str:
    """A claim's owner is named with its endpoint, so that waiters can reach it while the registry is down."""
    with contextlib.suppress(ModelExpressError):
        return f"{name}@{worker.server.listen()}"
    return name


class StorageClaim:
    """Each rank of a replica has one of these, and the leader speaks for them all."""

    def __init__(
        self, worker: Worker, request: ClaimRequest, is_leader: bool, waiting_for: Callable[[str], None]
    ) -> None:
        self.is_ours = False
        self._worker, self._registry, self._settings = worker, worker.registry, worker.settings
        self._request, self._is_leader, self._waiting_for = request, is_leader, waiting_for
        limit = math.inf if self._settings.wait_timeout is None else self._settings.wait_timeout
        self._waiter = Waiter(
            request, self._ask_while_waiting, self._is_at_work, time.monotonic, patience=0, limit=limit
        )
        self._created = time.monotonic()
        self._renewal: contextlib.ExitStack | None = None

    @property
    def may_be_taken(self) -> bool:
        return self._request.action == ClaimRequest.TAKE

    def allow_taking(self) -> None:
        """For a replica that cannot read storage, but has found that it can load from other layouts."""
        self._request.action = ClaimRequest.TAKE

    def wait(self, scope: str) -> str:
        """Only for the leader. Returns what to do next and whom we wait for, which `follow` gives to every rank."""
        registry, waiter, started = self._registry, self._waiter, time.monotonic()
        if scope != self._request.scope:
            self._request.scope, self._request.waiting_for = scope, ""
        while True:
            self._worker.require_open()
            usual = registry_patience(is_large=self._request.is_large, has_answered=registry.has_answered)
            waiter.patience = self._settings.registry_timeout or usual
            # An outage that began before this load counts, so a model and its draft wait for it only once.
            waiter.heard_at = max(waiter.heard_at, registry.silent_since if registry.is_down else time.monotonic())
            former_owner = self._request.waiting_for
            asked_at, step, now = time.monotonic(), waiter.step(), time.monotonic()
            owner, waited = self._request.waiting_for, now - self._created
            if owner and owner != former_owner:
                self._client(owner).check_trust_early()
            if step in (Next.WAIT, Next.SEARCH):
                self._waiting_for(owner)
                pause = max(claim_delay(waited), 0 if registry.is_down else back_off(now - asked_at))
                time.sleep(pause if step == Next.WAIT else min(pause, 0.25))
            if step != Next.WAIT or now - started > search_delay(waited):
                return f"{step.value} {waiter.gave_up:d} {owner}"

    def follow(self, scope: str, answer: str) -> tuple[Next, bool]:
        """Returns what to do next, and whether the replica has given up on an owner that was at work."""
        step, gave_up, owner = answer.split(" ", 2)
        self._request.scope, self.is_ours = scope, step == Next.OURS
        if self.is_ours and self._is_leader:
            self.start_renewing()  # The last search may take longer than the lease.
        if step in (Next.WAIT, Next.SEARCH):
            self._waiting_for(owner)
        return Next(step), gave_up == "1" or step == Next.OVERDUE

    def _is_at_work(self, owner: str) -> bool:
        return self._client(owner).is_at_work()

    def _client(self, owner: str) -> PeerClient:
        return PeerClient(owner, owner.rpartition("@")[2], self._worker.trust)

    def start_renewing(self) -> None:
        """Every rank renews while its process is at work: one may download while the rest wait for its lock."""
        if self._renewal:
            return
        done, owner, at_work = threading.Event(), self._request.owner, self._worker.server.at_work
        renewal = copy.deepcopy(self._request)
        renewal.waiting_for = owner

        def renew() -> None:
            activity = Activity(usage(), time.monotonic(), self._settings.storage_stall_timeout)
            while not done.is_set():
                if activity.is_at_work(usage(), time.monotonic()):
                    at_work.add(owner)
                    with contextlib.suppress(RegistryError):
                        self._call(renewal)
                else:
                    at_work.discard(owner)
                done.wait(RENEW_SECONDS)
            at_work.discard(owner)

        thread = threading.Thread(target=renew, name="mx-claim", daemon=True)
        thread.start()
        self._renewal = contextlib.ExitStack()
        self._renewal.callback(thread.join, self._registry.patience)
        self._renewal.callback(done.set)

    def stop_renewing(self) -> None:
        renewal, self._renewal = self._renewal, None
        if renewal:
            renewal.close()

    def release(self, *, abandon: bool = False) -> None:
        """Does nothing unless the claim is ours. To `abandon` it sends all waiters to storage at once."""
        self.stop_renewing()
        was_ours, self.is_ours = self.is_ours, False
        if was_ours and self._is_leader:
            request = copy.deepcopy(self._request)
            request.action = request.ABANDON if abandon else request.RELEASE
            with contextlib.suppress(RegistryError):
                self._call(request)

    def _ask_while_waiting(self, request: ClaimRequest) -> ClaimResponse:
        left = self._waiter.heard_at + self._waiter.patience - time.monotonic()
        is_patient = self._registry.is_down and left > self._registry.patience
        return self._call(request, min(left, _LONGEST_CALL_SECONDS) if is_patient else None)

    def _call(self, request: ClaimRequest, timeout: float | None = None) -> ClaimResponse:
        answer: ClaimResponse = self._registry.call_swarm("Claim", request, timeout) or ClaimResponse()
        return answer
