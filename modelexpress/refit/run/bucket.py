"""The objects of one run in an object store. docs/refit-store.md has the format."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, urlencode

import xxhash
from google.protobuf.message import Message

from modelexpress.errors import RefitError, SettingsError
from modelexpress.pieces.xxh3 import DIGEST_BYTES

M = TypeVar("M", bound=Message)

_FORMAT = "v1"
LATEST = "latest"


def store_url(prefix: str, **options: str | None) -> str:
    return f"{prefix}?{urlencode({name: value for name, value in options.items() if value})}"


def version_key(version: str) -> str:
    return f"versions/{_part(version)}"


def rank_key(publish_id: str, name: str | int = "index") -> str:
    return f"ranks/{_part(publish_id)}/{name}"


def _part(name: str) -> str:
    """A name may hold slashes and dots, and must stay one part of a key."""
    return quote(name, safe="").replace(".", "%2E").replace("%", "=")


class Bucket:
    def __init__(self, url: str, run: str) -> None:
        try:
            import obstore.store
        except ImportError:
            raise SettingsError('MX_REFIT_STORE needs obstore. Install the extra: pip install ".[store]"') from None
        self.url, _, query = url.partition("?")
        self._prefix, self._errors = f"{_FORMAT}/{_part(run)}/", (obstore.exceptions.BaseError, OSError, ValueError)
        options: dict[str, Any] = dict(parse_qsl(query))
        if options.get("endpoint", "").startswith("http://"):
            options["client_options"] = {"allow_http": True}
        with self._trying("open"):
            if "://" in (path := self.url.removeprefix("file://")):
                self._store: Any = obstore.store.from_url(self.url.rstrip("/"), **options)
            else:
                self._store = obstore.store.LocalStore(Path(path), mkdir=True)

    @contextlib.contextmanager
    def _trying(self, verb: str, key: str = "") -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            cause = str(error).partition("\n")[0][:500]
            raise RefitError(f"cannot {verb} {self.url.rstrip('/')}/{key and self._prefix + key}: {cause}") from None

    def write(self, key: str, content: bytes | bytearray) -> None:
        with self._trying("write", key):
            self._store.put(self._prefix + key, content)

    def read(self, key: str, start: int, end: int) -> memoryview:
        with self._trying("read", key):
            return memoryview(self._store.get_range(self._prefix + key, start=start, end=end))

    def save(self, key: str, message: Message) -> None:
        content = message.SerializeToString()
        self.write(key, xxhash.xxh3_128_digest(content) + content)

    def load(self, key: str, kind: type[M]) -> M | None:
        with self._trying("read", key):
            try:
                content = bytes(self._store.get(self._prefix + key).bytes())
            except FileNotFoundError:
                return None
            if content[:DIGEST_BYTES] != xxhash.xxh3_128_digest(content[DIGEST_BYTES:]):
                raise ValueError("it is damaged. Publish another version")
        return kind.FromString(content[DIGEST_BYTES:])
