"""modelexpress serve"""

import asyncio
import logging
import re
import signal
from collections.abc import Callable

from prometheus_client import start_http_server

from modelexpress.access.hosts import require_may_listen
from modelexpress.errors import SettingsError
from modelexpress.processes import allow_most_open_files
from modelexpress.registry.server import metrics
from modelexpress.registry.server.app import serving
from modelexpress.registry.stores.contract import Store
from modelexpress.registry.stores.memory_store import MemoryStore
from modelexpress.settings import Address, Settings, environment
from modelexpress.settings.address import own_host

log = logging.getLogger(__name__)


def run(host: str, port: int, store_url: str | None) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    settings, host = Settings(), _option("--host", host, own_host)
    logging.getLogger().setLevel(settings.log_level)
    _require_accounts_if_enforced(settings)
    require_may_listen(host, settings)  # Before the metrics port opens.
    store = open_store(_option("--store", store_url or "") or _url_from_environment(), settings)
    allow_most_open_files()  # Each worker keeps a connection open.
    if metrics_port := settings.port_for_metrics(metrics.DEFAULT_PORT):
        try:
            start_http_server(metrics_port, host, metrics.ALL)
        except OSError as error:
            where = Address(host, metrics_port)
            raise SettingsError(f"cannot serve metrics on {where}: {error.strerror}. Check MX_METRICS_PORT.") from None
    asyncio.run(_serve(Address(host, port), store, settings))


def _option(name: str, text: str, read: Callable[[str], str] = str) -> str:
    """No message shows the text, which may hold a password."""
    try:
        environment.require_expanded(text := environment.clean(text))
        return read(text)
    except SettingsError as error:
        raise SettingsError(f"{name} is invalid: {error}") from None


def _url_from_environment() -> str:
    """Other programs use REDIS_URL too, so it counts only with MX_METADATA_BACKEND."""
    variables = environment.variables()
    backend, url = variables.get("MX_METADATA_BACKEND", "").lower(), variables.get("REDIS_URL", "")
    if url and not backend:
        log.warning("REDIS_URL is ignored, and the state is kept in memory. To use it, set MX_METADATA_BACKEND=redis.")
    if backend in ("", "memory", "in-memory", "inmemory"):
        return "memory://"
    if backend not in ("redis", "valkey"):
        raise SettingsError(f"MX_METADATA_BACKEND={backend[:40]!r} is invalid: expected redis or memory")
    if not url:
        raise SettingsError("MX_METADATA_BACKEND is redis, so set REDIS_URL, such as redis://valkey:6379")
    return _option("REDIS_URL", url)


def _require_accounts_if_enforced(settings: Settings) -> None:
    if environment.variables().get("MODEL_EXPRESS_SECURITY_MODE", "").lower() == "enforce" and not settings.accounts:
        raise SettingsError("MODEL_EXPRESS_SECURITY_MODE is enforce, so list who may call in MX_SERVICE_ACCOUNTS")


def open_store(url: str, settings: Settings) -> Store:
    scheme, has_scheme, _ = url.partition("://")
    if scheme.lower() == "memory":
        return MemoryStore()
    from modelexpress.registry.stores.redis_store import RedisStore
    from modelexpress.registry.stores.redis_url import SCHEME

    if re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]+", url):
        url = f"redis://{url}"
    elif not (has_scheme and re.fullmatch(SCHEME, scheme, re.IGNORECASE)):
        named = f"for {scheme!r}" if has_scheme and scheme.isalnum() else "at that URL"
        raise SettingsError(
            f"there is no store {named}. Use memory://, redis://host:port, rediss://host:port "
            "or redis+sentinel://host:port/master."
        )
    # Every source has sent a heartbeat by then.
    return RedisStore(url, recovery_seconds=settings.heartbeat_interval_secs + 2)


async def _serve(address: Address, store: Store, settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(address, store, settings) as bound:
        print(f"registry listening on {bound}", flush=True)
        await stop.wait()
