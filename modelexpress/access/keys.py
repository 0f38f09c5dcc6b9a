"""The keys by which workers with ServiceAccount tokens know each other, and what is derived from them."""

import hashlib
import hmac

PERIOD_SECONDS = 300


def _derive(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"\0".join(parts), "sha256")


def for_time(secret: bytes, now: float) -> list[bytes]:
    """With the next period's too, two workers that asked less than a period apart have a key in common."""
    period = int(now // PERIOD_SECONDS)
    return [_derive(secret, b"period", b"%d" % number) for number in (period, period + 1)]


def key_id(key: bytes) -> bytes:
    return _derive(key, b"id")[:8]


def proof(key: bytes, endpoint: str, challenge: bytes) -> bytes:
    """It names the endpoint, so a stranger cannot pass on another worker's answer as its own."""
    return _derive(key, b"source", endpoint.encode(), challenge)


def reader_token(key: bytes) -> str:
    return _derive(key, b"reader").hex()


def token_digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
