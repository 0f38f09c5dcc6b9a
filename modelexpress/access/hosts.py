"""Keeps a process that has no credential on its own host."""

import ipaddress
import logging
import socket

from modelexpress.access.tokens import tokens
from modelexpress.errors import SettingsError
from modelexpress.settings import Settings

log = logging.getLogger(__name__)

HOW_TO_OPEN = (
    "Make a token with `openssl rand -hex 32`, and set it as MX_AUTH_TOKEN on the registry and every worker. "
    "Or set MX_TRUSTED_NETWORK=true if every host that can connect may read and supply weights."
)


def require_may_listen(host: str, settings: Settings) -> None:
    tokens(settings)  # An unusable token file is reported now, and not to each caller.
    if settings.is_closed and not settings.accounts and not is_loopback(host):
        raise SettingsError(f"with no token, the registry listens only on loopback, and not on {host}. {HOW_TO_OPEN}")


def host_to_serve_on(wanted: str, settings: Settings) -> str:
    if not settings.is_closed:
        return wanted
    if is_loopback(wanted):  # As an address, since a reader with no token trusts no name.
        return str(socket.getaddrinfo(wanted, 0)[0][4][0])
    log.warning("with no token, this worker serves and pulls only on its own host, not as %s. %s", wanted, HOW_TO_OPEN)
    return "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(route[4][0]).is_loopback for route in socket.getaddrinfo(host, 0))
    except (OSError, ValueError):
        return False


def is_this_host(host: str) -> bool:
    """For a host that a stranger may have named. No name is looked up, since its next answer could differ."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        # The kernel routes to an address of ours from that same address.
        ours = our_address_towards(socket.AF_INET if address.version == 4 else socket.AF_INET6, (str(address), 1))
        return address.is_loopback or ipaddress.ip_address(ours) == address
    except (OSError, ValueError):
        return False


def our_address_towards(family: socket.AddressFamily, address: tuple[object, ...]) -> str:
    """Connecting a UDP socket picks the route, and sends nothing."""
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
