"""The store's URL: one server, or Sentinels and the name of a master. No message shows a password."""

import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from modelexpress.errors import SettingsError
from modelexpress.settings import Address

SCHEME = r"(?:redis|valkey)(?P<tls>s)?(?P<sentinel>[+-]sentinel)?|tcp"
TIMEOUT_SECONDS = 1.5  # Below a worker's deadline, so that it hears the cause.

# A raw / or # in a password would turn the rest of it into a host name, which messages show.
_URL = rf"(?:{SCHEME})://(?P<login>[^/?#]*@)?(?P<hosts>[^/?#@]+)(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#@]*))?"
_INVALID = (
    "the store's URL is invalid. Write redis://[user:password@]host[:port][/database], or "
    "redis+sentinel://[user:password@]host[:port],host[:port]/master[/database], "
    "with passwords percent-encoded, and only options that redis-py knows."
)
_SENTINEL_OPTIONS = {"sentinel_username": "username", "sentinel_password": "password"}


class RedisUrl(NamedTuple):
    hosts: list[Address]  # The one server, or the Sentinels.
    master: str  # Empty without Sentinel.
    scheme: str
    login: str
    database: str
    options: dict[str, str]
    sentinel_login: dict[str, str]

    def __repr__(self) -> str:
        return "RedisUrl(...)"

    @classmethod
    def parse(cls, text: str) -> "RedisUrl":
        if not (match := re.fullmatch(_URL, text, re.IGNORECASE)):
            raise SettingsError(_INVALID)
        path = [unquote(part) for part in (match["path"] or "").split("/") if part]
        master = path.pop(0) if match["sentinel"] and path else ""
        if match["sentinel"] and not master:
            raise SettingsError("the store's URL lacks the master's name, as in redis+sentinel://host:26379/mymaster")
        if not match["sentinel"] and "," in match["hosts"]:
            raise SettingsError("the store's URL has several hosts. If they are Sentinels, write redis+sentinel://.")
        # Passwords in base64 have plus signs, which in a query would mean spaces.
        options = dict(parse_qsl((match["query"] or "").replace("+", "%2B")))
        login = {ours: options.pop(name) for name, ours in _SENTINEL_OPTIONS.items() if master and name in options}
        try:
            hosts = [_address(host.strip(), 26379 if master else 6379) for host in match["hosts"].split(",")]
            (database,) = path or ["0"]
            url = cls(
                hosts, master, "rediss" if match["tls"] else "redis", match["login"] or "", database, options, login
            )
            if not database.isdecimal():
                raise ValueError
            url.client(hosts[0]).connection_pool.make_connection()  # type: ignore[no-untyped-call]  # Checks the options.
        except (ValueError, TypeError, redis.RedisError):
            raise SettingsError(_INVALID) from None
        return url

    def client(self, address: Address) -> redis.asyncio.Redis:
        return self._client(f"{self.login}{address}/{self.database}?{urlencode(self.options)}")

    def sentinel(self, address: Address) -> redis.asyncio.Redis:
        tls = {name: value for name, value in self.options.items() if name.startswith("ssl_")}
        return self._client(f"{address}?{urlencode(tls)}", **self.sentinel_login)

    def _client(self, rest: str, **options: Any) -> redis.asyncio.Redis:
        if self.scheme == "rediss":
            options["ssl_check_hostname"] = True
        client: redis.asyncio.Redis = redis.asyncio.Redis.from_url(
            f"{self.scheme}://{rest}",
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            **options,
        )
        return client


def _address(text: str, default_port: int) -> Address:
    return Address.parse(text if re.search(r":[0-9]+$", text) else f"{text}:{default_port}")
