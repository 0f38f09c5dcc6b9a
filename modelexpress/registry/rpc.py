"""What our gRPC clients and servers have in common."""

import grpc

from modelexpress import limits
from modelexpress.access import tls
from modelexpress.settings import Address, Settings
from modelexpress.text import plain

_Options = list[tuple[str, int | str]]


def _sizes(largest_received: int) -> _Options:
    return [
        ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
        ("grpc.max_receive_message_length", largest_received),
    ]


def server_options(largest_request: int, ping_seconds: int = 15) -> _Options:
    return [
        *_sizes(largest_request),
        # With gRPC's default, a second server on a used port would silently take half of the calls.
        ("grpc.so_reuseport", 0),
        # By default, gRPC cancels calls once 1,000 are waiting, as they are when a fleet publishes again.
        ("grpc.server.max_pending_requests", 20_000),
        ("grpc.server.max_pending_requests_hard_limit", 40_000),
        # Frees what a frozen or vanished client holds.
        ("grpc.keepalive_time_ms", 1000 * ping_seconds),
        ("grpc.keepalive_timeout_ms", 1000 * ping_seconds),
        ("grpc.http2.ping_timeout_ms", 1000 * ping_seconds),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


_CLIENT_OPTIONS: _Options = [
    *_sizes(limits.MESSAGE_BYTES),
    # A new channel must not inherit an old one's failed connection and its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # An http_proxy meant for downloads must not capture traffic inside the cluster.
    ("grpc.enable_http_proxy", 0),
    # A headless Service lists every replica, and gRPC would have all workers call the first.
    ("grpc.service_config", '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'),
]


def add_port(server: grpc.Server | grpc.aio.Server, address: Address, settings: Settings) -> int:
    """Raises RuntimeError if the address cannot be bound. Each new connection gets the current certificate."""
    if not tls.for_server(settings):
        return server.add_insecure_port(str(address))

    def current() -> grpc.ServerCertificateConfiguration | None:
        found = tls.for_client(settings)
        if not (found and found.key and found.chain):
            return None
        authority = found.authority if settings.tls_mutual else None
        return grpc.ssl_server_certificate_configuration([(found.key, found.chain)], authority)

    credentials = grpc.dynamic_ssl_server_credentials(current(), current, settings.tls_mutual)  # type: ignore[arg-type]
    return server.add_secure_port(str(address), credentials)


def open_channel(address: Address, settings: Settings, certified_name: str = "") -> grpc.Channel:
    # Without the scheme, gRPC would take a host named "unix" for a local socket.
    target, found = f"dns:///{address}", tls.for_client(settings)
    if not found and not address.tls:
        return grpc.insecure_channel(target, _CLIENT_OPTIONS)
    credentials = grpc.ssl_channel_credentials(*((found.authority, found.key, found.chain) if found else ()))
    name: _Options = [("grpc.ssl_target_name_override", certified_name)] if certified_name else []
    return grpc.secure_channel(target, credentials, _CLIENT_OPTIONS + name)


def explain(error: grpc.RpcError) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer in time"
    details = plain((error.details() or "")[: limits.STRING_LENGTH])
    if "Connection refused" in details:
        return "connection refused"
    if details.startswith("failed to connect") and any(
        word in details.lower() for word in ("handshak", "closed", "verif")
    ):
        cause = details.partition("last error: ")[2] or details
        return f"{cause}; check that MX_TLS_DIR and MX_TLS_MUTUAL agree on both sides"
    return f"{error.code().name}: {details}"
