"""Picks transports by MX_TRANSPORT."""

import contextlib
import logging
import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from modelexpress.errors import SourceError, TransportError
from modelexpress.settings import Settings
from modelexpress.transport.agent import Agent
from modelexpress.transport.contract import Exporter, Link
from modelexpress.transport.nixl import NixlExporter, NixlLink, NixlReader
from modelexpress.transport.reach import is_one_sided
from modelexpress.transport.tcp import TcpLink
from modelexpress.weights.pool import AccessPool
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

T = TypeVar("T")

_told: set[str] = set()


@cache
def warm_up(settings: Settings) -> None:
    """Makes a process's first NIXL agent before any thread of ours runs. UCX then patches the C library's memory
    calls, which can crash a thread that is inside one."""
    if settings.transport != "tcp":
        with contextlib.suppress(TransportError):
            Agent(Weights({}, {}), settings, serving=False).close()


def nixl_exporters(weights: Weights, settings: Settings, agent: Agent | None = None) -> list[Exporter]:
    """What a source offers besides TCP, which it always offers."""
    exporter = _if_usable(lambda: NixlExporter(weights, settings, agent), settings)
    return [exporter] if exporter else []


def serving_agent(settings: Settings) -> Agent | None:
    """For a process with many small shares, since an agent for each would be slow and large."""
    return _if_usable(lambda: Agent(Weights({}, {}), settings, serving=True), settings)


def _if_usable(start: Callable[[], T], settings: Settings) -> T | None:
    try:
        return None if settings.transport == "tcp" else start()
    except TransportError as error:
        if settings.transport == "nixl":
            raise
        log.log(logging.DEBUG if str(error) in _told else logging.INFO, "offering TCP only: %s", error)
        _told.add(str(error))
        return None


class Dialer:
    """Opens the links of one pull, and owns what they share."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        self.weights, self.settings = weights, settings
        self._nixl = NixlReader(weights, settings)
        self._lock = threading.Lock()
        self._pools: dict[bool, AccessPool] = {}
        self._quiet = False

    def connect(self, host: str, grant: peer_pb2.Grant, part: int | None = None, *, avoid_nixl: bool = False) -> Link:
        """`part` is the one span of ours that the source holds, if it does not hold all."""
        offered, transport = grant.HasField("nixl"), self.settings.transport
        if transport == "nixl":
            if not offered:
                raise SourceError("it does not offer NIXL, and MX_TRANSPORT is nixl")
            return NixlLink(self._nixl, grant.nixl, part)
        if transport == "auto" and offered and not avoid_nixl and is_one_sided(grant.nixl.reach):
            try:
                return NixlLink(self._nixl, grant.nixl, part)
            except (SourceError, TransportError) as error:
                log.log(logging.DEBUG if self._quiet else logging.WARNING, "using TCP: %s", error)
                self._quiet = True
        return TcpLink(host, grant.tcp, self.settings, 0 if part is None else self.weights.pieces.parts[part].start)

    def pool(self, link: Link) -> AccessPool:
        with self._lock:
            if link.staged not in self._pools:
                self._pools[link.staged] = AccessPool(self.weights, staged=link.staged)
            return self._pools[link.staged]

    def close(self) -> None:
        self._quiet = True
        self._nixl.close()
        self._pools = {}
