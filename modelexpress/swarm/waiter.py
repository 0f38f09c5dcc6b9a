"""A replica's side of the storage claim: whether to go on waiting, to search again or to read storage."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from modelexpress.errors import OutageError, RegistryError
from modelexpress.wire.swarm_pb2 import ClaimRequest, ClaimResponse

# After an owner dies, a replica with no storage gives the others this long to take over.
_HANDOVER_SECONDS = 3


class Next(str, Enum):
    WAIT = "wait"
    SEARCH = "search"
    OURS = "ours"  # We hold the claim.
    ALONE = "alone"  # Nobody is loading for us.
    OVERDUE = "overdue"  # The owner has outlasted our limit, and we cannot replace it.


@dataclass
class Waiter:
    request: ClaimRequest  # What we ask each time. It names the owner that we last heard of.
    ask_registry: Callable[[ClaimRequest], ClaimResponse]
    is_at_work: Callable[[str], bool]  # Asks an owner itself.
    clock: Callable[[], float]
    patience: float  # How long the registry may be silent, if no owner is at work.
    limit: float = math.inf  # How long we wait for one owner.
    heard_at: float = -math.inf  # When the registry, or an owner in its place, last answered.
    gave_up: bool = False  # Whether we took the claim from an owner that had outlasted our limit.
    _owner_since: float = 0
    _owner_seen_at: float = -math.inf

    def step(self) -> Next:
        try:
            answer = self.ask_registry(self.request)
            self.heard_at = self.clock()
            return self._decide(answer)
        except RegistryError as error:
            owner = self.request.waiting_for
            if owner and not self._is_overdue() and self.is_at_work(owner):
                self.heard_at = self.clock()
            elif not isinstance(error, OutageError):
                raise
            return Next.WAIT if self.clock() - self.heard_at < self.patience else Next.ALONE

    def _decide(self, answer: ClaimResponse) -> Next:
        waited_for = self.request.waiting_for
        if self._note(answer.owner):
            return Next.OURS
        if answer.recovering or (waited_for and not answer.owner):
            return Next.SEARCH
        # A claim may lapse only because its owner cannot reach the registry, so the owner has the last word.
        is_gone = not answer.owner or (answer.lapsed and not self.is_at_work(answer.owner))
        if not is_gone:
            self._owner_seen_at = self.clock()
            if not self._is_overdue():
                return Next.WAIT
        if answer.owner and self.request.action == ClaimRequest.TAKE:
            return self._take_over(answer.owner)
        if not is_gone:
            return Next.OVERDUE
        is_watching = self.request.action == ClaimRequest.WATCH
        return Next.SEARCH if is_watching and self.clock() - self._owner_seen_at < _HANDOVER_SECONDS else Next.ALONE

    def _take_over(self, owner: str) -> Next:
        """Of the waiters that name the same owner, only the first succeeds. The rest then wait for that one."""
        request = ClaimRequest(take_over=owner)
        request.MergeFrom(self.request)
        self.gave_up = self._is_overdue()
        if self._note(successor := self.ask_registry(request).owner):
            return Next.OURS
        self.gave_up = False
        return Next.OVERDUE if successor == owner else Next.SEARCH

    def _note(self, owner: str) -> bool:
        """Returns whether we are the owner."""
        if owner != self.request.waiting_for:
            self._owner_since = self.clock()
        is_ours = owner == self.request.owner
        self.request.waiting_for = "" if is_ours else owner
        return is_ours

    def _is_overdue(self) -> bool:
        return self.clock() - self._owner_since >= self.limit
