"""Lets one replica of a cold fleet compile, while the others wait for its caches, as with the storage claim."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from modelexpress.caches.exchange import Exchange
from modelexpress.errors import RegistryError
from modelexpress.load.storage_claim import StorageClaim, owner_name
from modelexpress.serve.share import new_name
from modelexpress.serve.worker import Worker
from modelexpress.swarm.waiter import Next
from modelexpress.text import plain
from modelexpress.wire.swarm_pb2 import ClaimRequest

log = logging.getLogger(__name__)

WAIT, INSTALL, COMPILE = "wait", "install", "compile"
# From the end of warming up until the archive is listed, which includes packing up to 4 GB.
_PACKING_SECONDS = 30
_POLL_SECONDS = 0.2


class CompileClaim:
    """Only a replica's leader has one. Ranks compile together, so they must all wait or all go on."""

    def __init__(self, exchange: Exchange, slot: str, worker: Worker, deadline: float) -> None:
        self._exchange, self._slot, self._deadline, self._owner = exchange, slot, deadline, ""
        request = ClaimRequest(mx_source_id=exchange.source_id, owner=owner_name(worker, new_name()))
        self._claim = StorageClaim(worker, request, is_leader=True, waiting_for=self._say)

    def step(self) -> str:
        """Returns within seconds, so that the other ranks keep hearing from their leader."""
        if self._exchange.is_on_offer():
            return INSTALL
        if time.monotonic() > self._deadline:
            log.warning("compiling here, since %s takes too long", plain(self._owner))
            return COMPILE
        step, _ = self._claim.follow(self._slot, self._claim.wait(self._slot))
        if step in (Next.WAIT, Next.SEARCH):
            return WAIT
        if self._exchange.is_on_offer():  # An owner may have finished since our first look.
            self.release()
            return INSTALL
        return COMPILE

    def _say(self, owner: str) -> None:
        if owner and owner != self._owner:
            log.info("waiting for %s, which is compiling %s", plain(owner), self._exchange.source_id)
            self._owner = owner

    def release_once_shared(self) -> None:
        """Another rank of this host may be the one that shares. With nothing to share, all waiters go on at once."""

        def release() -> None:
            is_shared = False
            with contextlib.suppress(RegistryError, OSError):
                is_shared = self._exchange.has_entries() and wait_until(self._exchange.is_on_offer, _PACKING_SECONDS)
            self._claim.release(abandon=not is_shared)

        if self._claim.is_ours:
            threading.Thread(target=release, name="mx-claim", daemon=True).start()

    def release(self) -> None:
        self._claim.release()


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return holds
