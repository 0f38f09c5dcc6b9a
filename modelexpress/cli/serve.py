"""modelexpress serve"""

import asyncio
import logging
import os
import resource
import signal

from prometheus_client import start_http_server

from modelexpress.access.hosts import require_may_listen
from modelexpress.errors import SettingsError
from modelexpress.registry.server import metrics
from modelexpress.registry.server.app import serving
from modelexpress.registry.stores.contract import Store
from modelexpress.registry.stores.memory_store import MemoryStore
from modelexpress.settings import Address, Settings


def run(host: str, port: int, store_url: str | None) -> None:
    settings, host = Settings(), host.strip("[]")
    logging.basicConfig(level=settings.log_level, format="%(asctime)s %(levelname)s %(message)s")
    require_may_listen(host, settings)  # Before the metrics port opens.
    store = open_store(store_url or _url_from_environment(), settings)
    # Each worker keeps a connection open, and the usual soft limit is 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if metrics_port := settings.port_for_metrics(metrics.DEFAULT_PORT):
        try:
            start_http_server(metrics_port, host, metrics.ALL)
        except OSError as error:
            where = Address(host, metrics_port)
            raise SettingsError(f"cannot serve metrics on {where}: {error.strerror}. Check MX_METRICS_PORT.") from None
    asyncio.run(_serve(Address(host, port), store, settings))


def _url_from_environment() -> str:
    """Other programs use REDIS_URL too, so it counts only with MX_METADATA_BACKEND."""
    backend = os.environ.get("MX_METADATA_BACKEND", "").strip().lower() or "memory"
    if backend not in ("memory", "redis"):
        raise SettingsError("MX_METADATA_BACKEND must be redis or memory")
    if url := "memory://" if backend == "memory" else os.environ.get("REDIS_URL", "").strip():
        return url
    raise SettingsError("MX_METADATA_BACKEND is redis, so set REDIS_URL, such as redis://valkey:6379")


def open_store(url: str, settings: Settings) -> Store:
    scheme, has_scheme, _ = url.partition("://")
    if scheme == "memory":
        return MemoryStore()
    from modelexpress.registry.stores.redis_link import SCHEMES
    from modelexpress.registry.stores.redis_store import RedisStore

    if scheme not in SCHEMES:
        named = f"for {scheme!r}" if has_scheme and scheme.isalnum() else "at that URL"
        raise SettingsError(f"there is no store {named}. Use memory://, redis://host:port or rediss://host:port.")
    # Every source has sent a heartbeat by then.
    return RedisStore(url, recovery_seconds=settings.heartbeat_interval_secs + 2)


async def _serve(address: Address, store: Store, settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(address, store, settings) as bound:
        print(f"registry listening on {bound}", flush=True)
        await stop.wait()
