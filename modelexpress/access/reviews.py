"""The registry's memory of token reviews. It keeps the API server off the path of nearly every call."""

import asyncio
import dataclasses
import logging
import random
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from modelexpress import limits
from modelexpress.access import accounts, keys, tokens
from modelexpress.errors import ReviewError
from modelexpress.settings import Settings

log = logging.getLogger(__name__)

REVIEW_SECONDS = 120
# For this long after a review is due, calls pass while it runs. A token that was idle for longer waits for it.
GRACE_SECONDS = 60
# Refusals are remembered, and counted for each calling host, for at most this long.
REFUSAL_SECONDS = 10
REFUSALS_PER_HOST = 20
_RETRY_SECONDS = 10
_AT_ONCE = 16
_MOST_WAITING = 10_000


@dataclasses.dataclass
class _Accepted:
    expires: float
    due: float


class Reviews:
    """Used from one event loop. `review` blocks, and runs in threads."""

    def __init__(self, settings: Settings, review: Callable[[str], str], now: Callable[[], float] = time.time) -> None:
        self._settings, self._review, self._now = settings, review, now
        self._accepted: OrderedDict[bytes, _Accepted] = OrderedDict()  # The one reviewed longest ago is first.
        self._refused: dict[bytes, str] = {}
        self._refusals: Counter[str] = Counter()
        self._refusals_since = now()
        self._running: dict[bytes, asyncio.Task[str | ReviewError]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._threads = ThreadPoolExecutor(_AT_ONCE, "mx-review")
        self._outage: ReviewError | None = None
        self._failed_at = 0.0

    def is_accepted(self, token: str) -> bool:
        """From memory. If not, `refusal` has the answer."""
        now, known = self._now(), self._accepted.get(keys.token_digest(token))
        if not known or now >= min(known.expires, known.due + GRACE_SECONDS):
            return False
        if now >= known.due:
            self._start(token, known.expires, "")
        return True

    async def refusal(self, token: str, host: str) -> str:
        """Empty if the token is good. Raises ReviewError if that cannot be told now."""
        if not (claims := accounts.claims(token)):
            return f"{tokens.REFUSAL}, or MX_AUTH_TOKEN_PATH to a projected ServiceAccount token"
        if objection := accounts.objection(claims.account, claims.audiences, self._settings):
            return objection
        if not self._now() < claims.expires:
            return "the token has expired; mount its volume without subPath, so that the kubelet can renew it"
        self._forget_old_refusals()
        if refused := self._refused.get(keys.token_digest(token)):
            return refused
        if not (running := self._start(token, claims.expires, host)):
            raise ReviewError(f"{_MOST_WAITING:,} tokens are waiting for a review")
        # The review goes on if this caller gives up, so that its next attempt finds the answer.
        if isinstance(answer := await asyncio.shield(running), ReviewError):
            raise ReviewError(str(answer))
        return answer

    def _start(self, token: str, expires: float, host: str) -> asyncio.Task[str | ReviewError] | None:
        digest = keys.token_digest(token)
        if digest not in self._running and len(self._running) < _MOST_WAITING:
            self._running[digest] = asyncio.create_task(self._decide(token, digest, expires, host))
            self._running[digest].add_done_callback(lambda _: self._running.pop(digest))
        return self._running.get(digest)

    async def _decide(self, token: str, digest: bytes, expires: float, host: str) -> str | ReviewError:
        asked_at, known = self._now(), self._accepted.get(digest)
        async with self._slots:
            self._forget_old_refusals()
            if not known and self._refusals[host] >= REFUSALS_PER_HOST:
                return ReviewError(f"too many tokens from {host} were refused in the last {REFUSAL_SECONDS} s")
            # Those that queued behind a failure would only wait as long again.
            answer = self._outage if self._outage and self._failed_at > asked_at else await self._ask(token)
        if isinstance(answer, ReviewError):
            if not known:
                return answer
            known.due = self._now() + _RETRY_SECONDS
            return ""
        self._accepted.pop(digest, None)
        if answer:
            self._refused[digest] = answer
            self._refusals[host] += 1
        else:
            # At random, so that a fleet that started at once is not reviewed at once for ever.
            self._accepted[digest] = _Accepted(expires, self._now() + REVIEW_SECONDS * random.uniform(0.5, 1))
            self._forget_old_tokens()
        return answer

    async def _ask(self, token: str) -> str | ReviewError:
        try:
            answer = await asyncio.get_running_loop().run_in_executor(self._threads, self._review, token)
        except ReviewError as error:
            if not self._outage:
                log.error("new tokens must wait, and those already accepted hold until they expire: %s", error)
            self._outage, self._failed_at = error, self._now()
            return error
        if self._outage:
            log.info("the Kubernetes API server reviews tokens again")
        self._outage = None
        return answer

    def _forget_old_refusals(self) -> None:
        if not 0 <= self._now() - self._refusals_since < REFUSAL_SECONDS:
            self._refused, self._refusals, self._refusals_since = {}, Counter(), self._now()

    def _forget_old_tokens(self) -> None:
        while self._accepted and (
            len(self._accepted) > limits.RECORDS or next(iter(self._accepted.values())).expires < self._now()
        ):
            self._accepted.popitem(last=False)
