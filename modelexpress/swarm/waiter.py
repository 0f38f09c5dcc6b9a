"""A replica's side of the storage claim: whether to go on waiting, to search again or to read storage."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from modelexpress.errors import OutageError, RegistryError
from modelexpress.wire.swarm_pb2 import ClaimRequest, ClaimResponse

# After a holder dies, a replica with no storage gives the others this long to take over.
_HANDOVER_SECONDS = 3


class Next(str, Enum):
    WAIT = "wait"
    SEARCH = "search"
    OURS = "ours"  # We hold the claim.
    ALONE = "alone"  # Nobody is loading for us.
    OVERDUE = "overdue"  # The holder has outlasted our limit, and we cannot replace it.


@dataclass
class Waiter:
    request: ClaimRequest  # What we ask each time. It names the holder that we last heard of.
    ask_registry: Callable[[ClaimRequest], ClaimResponse]
    is_at_work: Callable[[str], bool]  # Asks a holder itself.
    clock: Callable[[], float]
    patience: float  # How long the registry may be silent, if no holder is at work.
    limit: float = math.inf  # How long we wait for one holder.
    heard_at: float = -math.inf  # When the registry, or a holder in its place, last answered.
    gave_up: bool = False  # Whether we took the claim from a holder that had outlasted our limit.
    _holder_since: float = 0
    _holder_seen_at: float = -math.inf

    def step(self) -> Next:
        try:
            answer = self.ask_registry(self.request)
            self.heard_at = self.clock()
            return self._decide(answer)
        except RegistryError as error:
            holder = self.request.waiting_for
            if holder and not self._is_overdue() and self.is_at_work(holder):
                self.heard_at = self.clock()
            elif not isinstance(error, OutageError):
                raise
            return Next.WAIT if self.clock() - self.heard_at < self.patience else Next.ALONE

    def _decide(self, answer: ClaimResponse) -> Next:
        waited_for = self.request.waiting_for
        if self._note(answer.holder):
            return Next.OURS
        if answer.recovering or (waited_for and not answer.holder):
            return Next.SEARCH
        # A claim may lapse only because its holder cannot reach the registry, so the holder has the last word.
        is_gone = not answer.holder or (answer.lapsed and not self.is_at_work(answer.holder))
        if not is_gone:
            self._holder_seen_at = self.clock()
            if not self._is_overdue():
                return Next.WAIT
        if answer.holder and self.request.action == ClaimRequest.TAKE:
            return self._take_over(answer.holder)
        if not is_gone:
            return Next.OVERDUE
        is_watching = self.request.action == ClaimRequest.WATCH
        return Next.SEARCH if is_watching and self.clock() - self._holder_seen_at < _HANDOVER_SECONDS else Next.ALONE

    def _take_over(self, holder: str) -> Next:
        """Of the waiters that name the same holder, only the first succeeds. The rest then wait for that one."""
        request = ClaimRequest(take_over=holder)
        request.MergeFrom(self.request)
        self.gave_up = self._is_overdue()
        if self._note(successor := self.ask_registry(request).holder):
            return Next.OURS
        self.gave_up = False
        return Next.OVERDUE if successor == holder else Next.SEARCH

    def _note(self, holder: str) -> bool:
        """Returns whether we are the holder."""
        if holder != self.request.waiting_for:
            self._holder_since = self.clock()
        is_ours = holder == self.request.owner
        self.request.waiting_for = "" if is_ours else holder
        return is_ours

    def _is_overdue(self) -> bool:
        return self.clock() - self._holder_since >= self.limit
