"""Which server is the primary, according to Redis Sentinel."""

import asyncio
from typing import NoReturn

import redis

from modelexpress.errors import StoreError
from modelexpress.registry.stores.redis_url import RedisUrl
from modelexpress.settings import Address

_POLL_SECONDS = 0.25


class Sentinels:
    """Each is asked all the time, since a replaced primary may go on taking writes, and any Sentinel may hang."""

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._answers: dict[Address, tuple[int, Address]] = {}  # With the number of the failover that chose it.
        self._failures: dict[Address, str] = {}
        self._primary: Address | None = None
        self._heard = asyncio.Event()
        self._watchers: list[asyncio.Task[NoReturn]] = []

    async def primary(self) -> Address:
        """While no Sentinel answers, the last one that they named."""
        self._watchers = self._watchers or [asyncio.create_task(self._watch(host)) for host in set(self._url.hosts)]
        await self._heard.wait()
        if not self._primary:
            causes = "; ".join(f"{host}: {cause}" for host, cause in self._failures.items())
            raise StoreError(f"no Sentinel names the master {self._url.master!r} ({causes})")
        return self._primary

    async def _watch(self, sentinel: Address) -> NoReturn:
        async with self._url.sentinel(sentinel) as client:
            while True:
                try:
                    self._answers[sentinel] = await self._ask(client)
                    # One that was cut off still names the old primary, under a lower number.
                    _, self._primary = max(self._answers.values(), key=lambda at: (at[0], at[1] == self._primary))
                except (redis.RedisError, OSError, asyncio.TimeoutError) as error:
                    self._answers.pop(sentinel, None)
                    is_login = isinstance(error, redis.AuthenticationError)
                    self._failures[sentinel] = f"{error}{' Check sentinel_password in the URL.' if is_login else ''}"
                if self._primary or len(self._failures) == len(self._watchers):
                    self._heard.set()
                await asyncio.sleep(_POLL_SECONDS)

    async def _ask(self, client: "redis.asyncio.Redis") -> tuple[int, Address]:
        # Until a failover has ended, only the second of these names the new primary.
        pipeline = client.pipeline(transaction=False)
        pipeline.execute_command("SENTINEL", "MASTER", self._url.master)
        pipeline.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._url.master)
        state, named = await pipeline.execute(raise_on_error=False)
        for reply in (state, named):
            if isinstance(reply, Exception):
                raise reply
        if not named:
            raise redis.ResponseError("No such master with that name")
        return int(state[state.index(b"config-epoch") + 1]), Address(named[0].decode(), int(named[1]))

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
