"""One connection to Redis or Valkey. The commands of concurrent calls share a round trip."""

import asyncio
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from modelexpress.errors import SettingsError, StoreError

SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss"}
_TIMEOUT_SECONDS = 1.5  # Below a worker's deadline, so that it hears the cause.


class RedisLink:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        options: dict[str, Any] = {"ssl_check_hostname": True} if SCHEMES[scheme] == "rediss" else {}
        try:
            parts = urlsplit(url)
            # A raw / or # in a password would turn the rest of it into a host name, which messages show.
            if not parts.hostname or rest.count("@") != parts.netloc.count("@") or parts.path.strip("/0123456789"):
                raise ValueError
            self.name = f"{parts.hostname}:{parts.port or 6379}"
            self._client = redis.asyncio.Redis.from_url(
                f"{SCHEMES[scheme]}://{rest}",
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
                **options,
            )
            self._client.connection_pool.make_connection()  # type: ignore[no-untyped-call]  # Checks the options.
        except (ValueError, TypeError, redis.RedisError):
            raise SettingsError(
                "the store's URL is invalid. Write redis://[user:password@]host[:port][/database], "
                "with the password percent-encoded, and only options that redis-py knows."
            ) from None
        self._waiting: list[tuple[tuple[Any, ...], asyncio.Future[Any]]] = []
        self._sender: asyncio.Task[None] | None = None

    async def call(self, *command: Any) -> Any:
        self._waiting.append((command, reply := asyncio.get_running_loop().create_future()))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        if isinstance(result := await reply, Exception):
            raise StoreError(f"its store at {self.name} failed: {result}")
        return result

    async def _send(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            pipeline = self._client.pipeline(transaction=False)
            for command, _ in batch:
                pipeline.execute_command(*command)
            try:
                results = await pipeline.execute(raise_on_error=False)
            except (redis.RedisError, OSError, asyncio.TimeoutError) as error:
                # Those that came meanwhile would only wait as long again.
                batch, self._waiting = batch + self._waiting, []
                results = [error] * len(batch)
            for (_, reply), result in zip(batch, results, strict=True):
                if not reply.done():
                    reply.set_result(result)
            # After a failover, the name may lead to the new primary.
            if any(isinstance(result, redis.ReadOnlyError) for result in results):
                await self._client.connection_pool.disconnect()

    async def close(self) -> None:
        if self._sender:
            self._sender.cancel()
        await self._client.aclose()
