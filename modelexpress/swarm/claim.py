"""The registry's side of the storage claim: the right of one replica to read storage while the others wait for it."""

from dataclasses import dataclass

from modelexpress.wire.swarm_pb2 import ClaimRequest, ClaimResponse

RENEW_SECONDS = 1
LEASE_SECONDS = 5
_ABANDONED_SECONDS = 60


@dataclass
class Claim:
    owner: str = ""
    expires: float = 0
    released: bool = False
    abandoned_until: float = 0

    def answer(self, request: ClaimRequest, now: float, *, recovering: bool = False) -> ClaimResponse:
        """While the registry is `recovering`, an owner's silence and an empty listing both prove nothing."""
        if request.action in (request.RELEASE, request.ABANDON):
            if request.owner == self.owner:
                self.expires, self.released = now, True
                self.abandoned_until = now + _ABANDONED_SECONDS if request.action == request.ABANDON else 0
            return ClaimResponse()
        if request.waiting_for and not self.owner:
            # The registry has restarted. The claim counts as lapsed, so that a renewal corrects an outdated waiter.
            self.owner, self.expires = request.waiting_for, now
        # After a successful storage load, waiters pull from that replica, so none of them gets the claim.
        if now < self.abandoned_until or (self.released and request.waiting_for == self.owner):
            return ClaimResponse()
        if request.action == request.TAKE and self._may_take(request, now, recovering):
            self.owner, self.expires, self.released = request.owner, now + LEASE_SECONDS, False
        if self.released or not self.owner:
            return ClaimResponse(recovering=recovering)
        return ClaimResponse(owner=self.owner, lapsed=now >= self.expires and not recovering)

    def _may_take(self, request: ClaimRequest, now: float, recovering: bool) -> bool:
        if request.waiting_for == request.owner and now >= self.expires:
            return True  # The caller is already reading storage.
        if self.released or not self.owner:
            return not recovering
        return self.owner in (request.owner, request.take_over)

    @property
    def kept_until(self) -> float:
        return self.expires + _ABANDONED_SECONDS
