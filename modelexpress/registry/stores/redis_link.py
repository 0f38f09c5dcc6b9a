"""One connection to the primary of a Redis or Valkey. The commands of concurrent calls share a round trip."""

import asyncio
import contextlib
import logging
import re
import time
from typing import Any

import redis

from modelexpress.errors import StoreError
from modelexpress.registry.stores.redis_sentinels import Sentinels
from modelexpress.registry.stores.redis_url import RedisUrl

log = logging.getLogger(__name__)

OLDEST = (6, 0)
_INSPECT_SECONDS = 1
_RECONNECT_SECONDS = 0.1

_Command = tuple[Any, ...]


class RedisLink:
    def __init__(self, url: str) -> None:
        # How often another server has taken over. Each may lack the last writes to the one before.
        self.failovers = 0
        self._url = RedisUrl.parse(url)
        self._sentinels = Sentinels(self._url) if self._url.master else None
        self._address = self._url.hosts[0]
        self._client = self._url.client(self._address)
        self._server = ""
        self._inspected_at = self._dropped_at = float("-inf")
        self._waiting: list[tuple[_Command, asyncio.Future[Any]]] = []
        self._sender: asyncio.Task[None] | None = None

    async def call(self, *command: Any) -> Any:
        self._waiting.append((command, reply := asyncio.get_running_loop().create_future()))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        if isinstance(result := await reply, Exception):
            raise StoreError(f"its store at {self._address} failed: {result}")
        return result

    async def _send(self) -> None:
        while self._waiting:
            await asyncio.sleep(self._dropped_at + _RECONNECT_SECONDS - time.monotonic())
            batch, self._waiting = self._waiting, []
            try:
                results = await self._execute([command for command, _ in batch])
            except (redis.RedisError, OSError, asyncio.TimeoutError, StoreError) as error:
                # Those that came meanwhile would only wait as long again.
                batch, self._waiting = batch + self._waiting, []
                results = [error] * len(batch)
            for (_, reply), result in zip(batch, results, strict=True):
                if not reply.done():
                    reply.set_result(result)
            # The name may now lead to a new primary. Any error counts, since servers say so in many ways
            # (READONLY, MASTERDOWN, LOADING, NOREPLICAS), and Redis 6 wraps each in a script's own error.
            if any(isinstance(result, Exception) for result in results):
                await self._drop_connection()

    async def _execute(self, commands: list[_Command]) -> list[Any]:
        if self._sentinels and (primary := await self._sentinels.primary()) != self._address:
            log.info("Sentinel names %s as the store's primary", primary)
            await self._drop_connection()
            self._address, self._client = primary, self._url.client(primary)
        if time.monotonic() > self._inspected_at + _INSPECT_SECONDS:
            await self._inspect()
            self._inspected_at = time.monotonic()
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return await pipeline.execute(raise_on_error=False)

    async def _inspect(self) -> None:
        """A replica answers reads with old data, and may be set to take writes that nobody else will see."""
        try:
            info = await self._client.info()
        except redis.ResponseError:  # An ACL may forbid it.
            return
        version = str(info.get("redis_version", ""))
        if (numbers := re.match(r"(\d+)\.(\d+)", version)) and (int(numbers[1]), int(numbers[2])) < OLDEST:
            raise StoreError(
                f"it is Redis {version}, and the oldest that works is {OLDEST[0]}.{OLDEST[1]}. Upgrade it."
            )
        if info.get("redis_mode", info.get("server_mode")) == "sentinel":
            raise StoreError("it is a Sentinel. Write its URL as redis+sentinel://host:port/master.")
        if info.get("role") == "slave":
            raise StoreError("it is a replica. Unless a failover is under way, name the primary or the Sentinels.")
        server, self._server = self._server, str(info.get("run_id"))
        self.failovers += server not in ("", self._server)

    async def _drop_connection(self) -> None:
        self._inspected_at, self._dropped_at = float("-inf"), time.monotonic()
        with contextlib.suppress(redis.RedisError, OSError):  # A server that hangs does not see us off.
            await self._client.connection_pool.disconnect()

    async def close(self) -> None:
        if self._sender:
            self._sender.cancel()
        if self._sentinels:
            await self._sentinels.close()
        await self._client.aclose()
