"""Listening sockets for a worker."""

import errno
import socket
from collections.abc import Callable
from typing import TypeVar

from modelexpress.access.hosts import is_loopback
from modelexpress.errors import TransportError

T = TypeVar("T")

# Ranks of one host take the first free port from the base. Device indexes cannot tell them apart:
# under Ray, each sees only device 0.
_PORT_RANGE = 64


def bind_address(host: str) -> tuple[socket.AddressFamily, str]:
    """The address to listen on: `host` if it is ours, or every interface if it is forwarded to us."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise TransportError(f"cannot resolve {host}: {error}. Check MX_WORKER_HOST.") from None
    with socket.socket(family) as probe:
        try:
            probe.bind(address)
        except OSError as error:
            # Nothing is forwarded to loopback, and a worker with no token must never listen on every interface.
            if error.errno != errno.EADDRNOTAVAIL or is_loopback(host):
                raise TransportError(f"cannot listen on {host}: {error}") from None
            return family, "::" if family == socket.AF_INET6 else "0.0.0.0"
    return family, str(address[0])


def first_free(base: int, listen: Callable[[int], T]) -> T:
    """Calls `listen` on one port after another until it raises no OSError. A base of 0 asks the kernel."""
    failure = None
    for port in range(base, min(base + _PORT_RANGE, 65536)) if base else [0]:
        try:
            return listen(port)
        except OSError as error:
            failure = error
    raise TransportError(f"found no port to listen on from {base}: {failure}")
