"""Picks transports by MX_TRANSPORT and by what will really work, and says when it falls back."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping

from modelexpress import limits
from modelexpress.errors import SourceError, TransportError
from modelexpress.model.channels import ChannelPool
from modelexpress.model.device.accelerator import HOST
from modelexpress.model.weights import Weights
from modelexpress.settings import Settings
from modelexpress.text import plain
from modelexpress.transport.contract import Exporter, Link
from modelexpress.transport.delays import OwnDelays
from modelexpress.transport.ipc import IpcExporter, IpcLink, gpu_region
from modelexpress.transport.nixl.agent import Agent, agent_for, has_use_for_nixl
from modelexpress.transport.nixl.link import NixlExporter, NixlLink, NixlReader
from modelexpress.transport.nixl.reach import host_label, is_one_sided
from modelexpress.transport.tcp.link import TcpLink
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

_told: set[str] = set()


class NotOffered:
    """Stands in for an exporter that could not start, and tells readers why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def admit(self, grant: peer_pb2.Grant) -> contextlib.AbstractContextManager[object]:
        grant.not_offered.append(self._reason)
        return contextlib.nullcontext()

    def close(self) -> None:
        """It holds nothing."""


def one_sided_exporters(weights: Weights, settings: Settings, agent: Agent | None = None) -> list[Exporter]:
    """What a source offers besides TCP, which it always offers."""

    def nixl() -> Exporter:
        if not agent and not has_use_for_nixl(settings):
            raise TransportError("the host has no RDMA port, or the worker no token")
        return NixlExporter(weights, settings, agent)

    exporters = [] if settings.transport == "tcp" else [_if_usable("NIXL", nixl, settings)]
    if settings.transport == "auto" and gpu_region(weights) is not None:
        exporters.append(_if_usable("IPC", lambda: IpcExporter(weights), settings))
    return exporters


def serving_agent(settings: Settings) -> Agent | None:
    """For a process with many small shares, since an agent for each would be slow and large."""
    try:
        return agent_for(Weights({}, {}), settings, serving=True) if has_use_for_nixl(settings) else None
    except TransportError:
        if settings.transport == "nixl":
            raise
        return None  # Each share then says why.


def _if_usable(name: str, start: Callable[[], Exporter], settings: Settings) -> Exporter:
    try:
        return start()
    except TransportError as error:
        if settings.transport == "nixl":
            raise
        _tell_once(reason := f"not offering {name}: {error}")
        return NotOffered(reason)


def _tell_once(line: str) -> None:
    if line not in _told:
        _told.add(line)
        log.info("%s", line)


class Dialer:
    """Opens the links of one pull, and owns what they share."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        self.weights, self.settings = weights, settings
        self.delays = OwnDelays()
        self._nixl = NixlReader(weights, settings, self.delays)
        self._lock = threading.Lock()
        self._channels: dict[bool, ChannelPool] = {}  # By whether they are for host memory only.
        self._quiet = False

    def connect(
        self, host: str, grant: peer_pb2.Grant, part: int | None = None, failed: Mapping[str, str] | None = None
    ) -> Link:
        """`part` is the one span of ours that the source holds, if it does not hold all. `failed` names the
        transports that have already failed against this source, and why."""
        if self.settings.transport == "nixl":
            if not grant.HasField("nixl"):
                raise SourceError("it does not offer NIXL, and MX_TRANSPORT is nixl")
            return NixlLink(self._nixl, grant.nixl, part)
        if self.settings.transport == "tcp":
            return self._tcp(host, grant, part)

        failed, link = dict(failed or {}), None
        for transport in self._one_sided(grant):
            if not link and transport not in failed:
                try:
                    link = (
                        self._ipc(host, grant, part) if transport == "ipc" else NixlLink(self._nixl, grant.nixl, part)
                    )
                except (SourceError, TransportError) as error:
                    failed[transport] = str(error)
        link = link or self._tcp(host, grant, part)
        if failed and not self._quiet:
            self._quiet = True
            reasons = "; ".join(f"{name} failed: {plain(why)}" for name, why in failed.items())
            log.warning("pulling from %s over %s, because %s", host, link.transport, reasons)
        elif not failed and link.transport == "tcp":
            reasons = "; ".join(f"it is {plain(reason[: limits.STRING_LENGTH])}" for reason in grant.not_offered[:2])
            why = reasons or ("both sides need RDMA" if grant.HasField("nixl") else "it offers only TCP")
            _tell_once(f"pulling over TCP, because the source's memory cannot be read directly: {why}")
        return link

    def _one_sided(self, grant: peer_pb2.Grant) -> list[str]:
        """The best comes first."""
        names = []
        if grant.ipc.host == host_label() and gpu_region(self.weights) is not None:
            names.append("ipc")
        has_nixl = grant.HasField("nixl") and has_use_for_nixl(self.settings)
        if has_nixl and is_one_sided(grant.nixl.reach, self.settings, on_device=self.weights.device != HOST):
            names.append("nixl")
        return names

    def _ipc(self, host: str, grant: peer_pb2.Grant, part: int | None) -> Link:
        return IpcLink(self.weights, grant.ipc, part, self.delays, lambda: self._tcp(host, grant, part, host_only=True))

    def _tcp(self, host: str, grant: peer_pb2.Grant, part: int | None, *, host_only: bool = False) -> Link:
        with self._lock:
            if host_only not in self._channels:
                with self.delays.setting_up():
                    self._channels[host_only] = ChannelPool(self.weights, host_only=host_only)
            channels = self._channels[host_only]
        first = 0 if part is None else self.weights.pieces.parts[part].start
        return TcpLink(host, grant.tcp, self.settings, channels, first)

    def close(self) -> None:
        self._quiet = True
        self._nixl.close()
        self._channels = {}
