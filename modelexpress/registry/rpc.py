"""What our gRPC clients and servers have in common."""

import hmac
from collections.abc import Iterable, Sequence

import grpc

from modelexpress.settings import Address, Settings

_LARGEST_MESSAGE = 100 << 20  # What existing clients may send.
_LIMITS = [("grpc.max_send_message_length", _LARGEST_MESSAGE), ("grpc.max_receive_message_length", _LARGEST_MESSAGE)]

SERVER_OPTIONS = [
    *_LIMITS,
    # With gRPC's default, a second server on a used port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
    # Frees what a frozen or vanished client holds.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]
_CLIENT_OPTIONS = [
    *_LIMITS,
    # A new channel must not inherit an old one's failed connection and its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # An http_proxy meant for downloads must not capture traffic inside the cluster.
    ("grpc.enable_http_proxy", 0),
]


def open_channel(address: Address) -> grpc.Channel:
    if address.tls:
        return grpc.secure_channel(str(address), grpc.ssl_channel_credentials(), _CLIENT_OPTIONS)
    return grpc.insecure_channel(str(address), _CLIENT_OPTIONS)


def credentials(settings: Settings) -> tuple[tuple[str, str], ...]:
    token = settings.auth_token.get_secret_value()
    return (("authorization", f"Bearer {token}"),) if token else ()


def is_allowed(settings: Settings, metadata: Iterable[Sequence[str | bytes]] | None) -> bool:
    given = next((str(value) for key, value in metadata or () if key == "authorization"), "")
    return all(hmac.compare_digest(given.encode(), wanted.encode()) for _, wanted in credentials(settings))


REFUSED_TOKEN = "the token is missing or wrong; set MX_AUTH_TOKEN as on the server"


def explain(error: grpc.RpcError) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer in time"
    details = error.details() or ""
    return "connection refused" if "Connection refused" in details else f"{error.code().name}: {details}"
