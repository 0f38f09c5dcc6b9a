"""Picks transports by MX_TRANSPORT."""

import logging

from modelexpress.errors import SourceError, TransportError
from modelexpress.settings import Settings
from modelexpress.transport.contract import Exporter, Link
from modelexpress.transport.nixl import NixlExporter, NixlLink
from modelexpress.transport.reach import is_one_sided
from modelexpress.transport.tcp import TcpLink
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)


def nixl_exporters(weights: Weights, settings: Settings) -> list[Exporter]:
    """What a source offers besides TCP, which it always offers."""
    if settings.transport == "tcp":
        return []
    try:
        return [NixlExporter(weights, settings)]
    except TransportError as error:
        if settings.transport == "nixl":
            raise
        log.info("offering TCP only: %s", error)
        return []


def connect(weights: Weights, host: str, grant: peer_pb2.Grant, settings: Settings, *, avoid_nixl: bool) -> Link:
    """`avoid_nixl` is for a second try: two RDMA NICs need not share a fabric."""
    offered = grant.HasField("nixl")
    if settings.transport == "nixl":
        if not offered:
            raise SourceError("it does not offer NIXL, and MX_TRANSPORT is nixl")
        return NixlLink(weights, grant.nixl, settings)
    if settings.transport == "auto" and offered and not avoid_nixl and is_one_sided(grant.nixl.reach):
        try:
            return NixlLink(weights, grant.nixl, settings)
        except (SourceError, TransportError) as error:
            log.warning("using TCP: %s", error)
    return TcpLink(host, grant.tcp, settings.stall_timeout)
