"""Hosts and ports, as URLs, gRPC targets and Kubernetes write them."""

import ipaddress
import re
from typing import NamedTuple

from modelexpress.errors import SettingsError

DEFAULT_REGISTRY_PORT = 8001

_TLS_SCHEMES = ("https", "grpcs")
_SCHEMES = ("", "http", "grpc", "tcp", "dns", "passthrough", "ipv4", "ipv6", *_TLS_SCHEMES)
# gRPC's own schemes need no slashes, but `dns:8001` is a host and a port.
_SCHEME = r"([a-z][\w+.-]*):/{2,3}|(dns|ipv4|ipv6|unix|unix-abstract|vsock):(?![0-9]+/?$)/?"
_EXPECTED = "expected host:port with a port from 1 to 65535, such as registry:8001"


class Address(NamedTuple):
    host: str
    port: int
    tls: bool = False

    @classmethod
    def parse(cls, text: str) -> "Address":
        text = text.strip()
        prefix = re.match(_SCHEME, text, re.IGNORECASE)
        scheme, rest = ((prefix[1] or prefix[2]).lower(), text[prefix.end() :]) if prefix else ("", text)
        rest = rest.removesuffix("/")
        if scheme not in _SCHEMES:
            raise SettingsError(f"{scheme}: addresses are not supported; expected host:port, or dns:///host:port")
        if scheme == "dns" and "/" in rest:
            raise SettingsError("a DNS server cannot be named here; expected dns:///host:port, with three slashes")
        if "," in rest and "@" not in rest:
            raise SettingsError("expected one host:port; for several replicas, give a name that resolves to all")
        if _ip(rest) and ":" in rest:
            start, _, end = rest.rpartition(":")
            if end.isdigit() and _ip(start):
                raise SettingsError(f"its end may be a port or not; write [{start}]:{end}, or [{rest}]")
            rest = f"[{rest}]"
        match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?", rest)
        port = int(match[2] or DEFAULT_REGISTRY_PORT) if match else 0
        if not match or not 0 < port < 65536:
            raise SettingsError(_EXPECTED + (" or [fd00::1]:8001" if rest.count(":") > 1 else ""))
        return cls(match[1].strip("[]"), port, scheme in _TLS_SCHEMES)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def own_host(text: str) -> str:
    """Of a dual-stack pod's two addresses, the first, which Kubernetes calls its primary one."""
    hosts = [host.strip("[]") for host in text.replace(",", " ").split()] or [""]
    addresses = [_ip(re.sub(r"/[0-9]+$", "", host)) for host in hosts]
    if len(hosts) > 1 and sorted(address.version if address else 0 for address in addresses) != [4, 6]:
        raise SettingsError("it lists several hosts; expected one, or one IPv4 and one IPv6 address")
    if not addresses[0] and not re.fullmatch(r"[\w.-]*", hosts[0]):
        raise SettingsError("expected a name or an address, without a scheme or a port")
    return hosts[0].partition("/")[0]


def advertised_host(text: str) -> str:
    if (address := _ip(host := own_host(text))) and address.is_unspecified:
        raise SettingsError("expected an address at which other hosts reach this one; unset it to have one chosen")
    return host


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return None if "%" in text else ipaddress.ip_address(text)
    except ValueError:
        return None
