"""The right of one replica to read storage while the others wait for it."""

from dataclasses import dataclass

RENEW_SECONDS = 1
LEASE_SECONDS = 5
_ABANDONED_SECONDS = 60


@dataclass
class Claim:
    owner: str = ""
    expires: float = 0
    released: bool = False
    abandoned_until: float = 0

    def ask(self, owner: str, waiting_for: str, now: float, *, take: bool) -> str:
        """The holder, if there is one."""
        if waiting_for and not self.owner:
            # The registry has restarted. The holder gets time to say that it is still at work.
            self.owner, self.expires = waiting_for, now + LEASE_SECONDS
        # After a successful storage load, waiters pull from that replica, so none of them gets the claim.
        if now < self.abandoned_until or (self.released and waiting_for == self.owner):
            return ""
        if take and (now >= self.expires or owner == self.owner):
            self.owner, self.expires, self.released = owner, now + LEASE_SECONDS, False
        return self.owner if now < self.expires else ""

    def release(self, owner: str, now: float, *, abandon: bool) -> None:
        if owner == self.owner:
            self.expires, self.released = now, True
            self.abandoned_until = now + _ABANDONED_SECONDS if abandon else 0

    @property
    def kept_until(self) -> float:
        return self.expires + _ABANDONED_SECONDS
