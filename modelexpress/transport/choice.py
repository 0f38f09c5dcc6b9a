"""Picks transports by MX_TRANSPORT and by what will really work, and says when it falls back."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping

from modelexpress import limits
from modelexpress.errors import SourceError, TransportError
from modelexpress.pieces.channels import ChannelPool
from modelexpress.pieces.overlap import Overlap
from modelexpress.pieces.regions import HOST_DEVICE, Device
from modelexpress.pieces.store import PieceStore
from modelexpress.settings import Settings
from modelexpress.text import plain
from modelexpress.transport.contract import Exporter, Link
from modelexpress.transport.delays import OwnDelays
from modelexpress.transport.file import FileExporter, FileLink
from modelexpress.transport.ipc import IpcExporter, IpcLink, gpu_region
from modelexpress.transport.nixl.agents import Agents
from modelexpress.transport.nixl.link import NixlExporter, NixlLink, NixlReader
from modelexpress.transport.nixl.reach import host_label, is_one_sided
from modelexpress.transport.tcp.link import TcpLink
from modelexpress.transport.tcp.server import TcpExporter, TcpServer
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)


class NotOffered:
    """Stands in for an exporter that could not start, and tells readers why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def admit(self, grant: peer_pb2.Grant) -> contextlib.AbstractContextManager[object]:
        grant.not_offered.append(self._reason)
        return contextlib.nullcontext()

    def close(self) -> None:
        """It holds nothing."""


class Transports:
    """What a worker's shares and pulls have in common: its data port and its NIXL agents."""

    def __init__(self, settings: Settings, device: Device = HOST_DEVICE) -> None:
        self.settings, self.agents, self.tcp = settings, Agents(settings, device), TcpServer(settings)
        self._told: set[str] = set()

    def exporters(self, store: PieceStore) -> Iterator[Exporter]:
        """A source always offers TCP, and the others where it can. The caller closes each that it gets."""

        def nixl() -> Exporter:
            if not self.agents.are_of_use_for(store.device):
                raise TransportError("the host has no RDMA port, or the worker no token")
            return NixlExporter(store, self.agents)

        yield TcpExporter(store, self.tcp)
        yield FileExporter(store)
        if self.settings.transport != "tcp":
            yield self._if_usable("NIXL", nixl)
        if self.settings.transport == "auto" and gpu_region(store) is not None:
            yield self._if_usable("IPC", lambda: IpcExporter(store))

    def _if_usable(self, name: str, start: Callable[[], Exporter]) -> Exporter:
        try:
            return start()
        except TransportError as error:
            if self.settings.transport == "nixl":
                raise
            self.log_once(reason := f"not offering {name}: {error}")
            return NotOffered(reason)

    def log_once(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            log.info("%s", line)

    def close(self) -> None:
        self.tcp.close()
        self.agents.close()


class Dialer:
    """Opens the links of one pull, and owns what they share."""

    def __init__(self, store: PieceStore, transports: Transports) -> None:
        self.store, self.settings, self._transports = store, transports.settings, transports
        self.delays = OwnDelays()
        self._nixl = NixlReader(store, transports.agents, self.delays)
        self._lock = threading.Lock()
        self._channels: dict[bool, ChannelPool] = {}  # By whether they are for host memory only.
        self._quiet = False

    def connect(
        self, host: str, grant: peer_pb2.Grant, overlap: Overlap | None = None, failed: Mapping[str, str] | None = None
    ) -> Link:
        """`overlap` is what the source holds, if it is not a whole copy. `failed` names the
        transports that have already failed against this source, and why."""
        if self.settings.transport == "nixl":
            if grant.file.host == host_label():  # It uses no network.
                return self._open("file", host, grant, overlap)
            if not grant.HasField("nixl"):
                raise SourceError("it does not offer NIXL, and MX_TRANSPORT is nixl")
            return NixlLink(self._nixl, grant.nixl, overlap)
        if self.settings.transport == "tcp":
            return self._tcp(host, grant, overlap)

        failed, link = dict(failed or {}), None
        for transport in self._one_sided(grant):
            if not link and transport not in failed:
                try:
                    link = self._open(transport, host, grant, overlap)
                except (SourceError, TransportError) as error:
                    failed[transport] = str(error)
        link = link or self._tcp(host, grant, overlap)
        if failed and not self._quiet:
            self._quiet = True
            reasons = "; ".join(f"{name} failed: {plain(why)}" for name, why in failed.items())
            log.warning("pulling from %s over %s, because %s", host, link.transport, reasons)
        elif not failed and link.transport == "tcp":
            reasons = "; ".join(f"it is {plain(reason[: limits.STRING_LENGTH])}" for reason in grant.not_offered[:2])
            why = reasons or ("both sides need RDMA" if grant.HasField("nixl") else "it offers only TCP")
            self._transports.log_once(f"pulling over TCP, because the source's memory cannot be read directly: {why}")
        return link

    def _one_sided(self, grant: peer_pb2.Grant) -> list[str]:
        """The best comes first."""
        names = ["file"] if grant.file.host == host_label() else []
        if grant.ipc.host == host_label() and gpu_region(self.store) is not None:
            names.append("ipc")
        has_nixl = grant.HasField("nixl") and self._transports.agents.are_of_use_for(self.store.device)
        if has_nixl and is_one_sided(grant.nixl.reach, self.settings, on_device=not self.store.device.is_host):
            names.append("nixl")
        return names

    def _open(self, transport: str, host: str, grant: peer_pb2.Grant, overlap: Overlap | None) -> Link:
        if transport == "file":
            return FileLink(grant.file, overlap or Overlap.whole(self.store), self._pool())
        if transport == "nixl":
            return NixlLink(self._nixl, grant.nixl, overlap)
        return IpcLink(
            self.store, grant.ipc, overlap, self.delays, lambda: self._tcp(host, grant, overlap, host_only=True)
        )

    def _tcp(self, host: str, grant: peer_pb2.Grant, overlap: Overlap | None, *, host_only: bool = False) -> Link:
        return TcpLink(host, grant.tcp, self.settings, self._pool(host_only=host_only), overlap)

    def _pool(self, *, host_only: bool = False) -> ChannelPool:
        with self._lock:
            if host_only not in self._channels:
                with self.delays.setting_up():
                    self._channels[host_only] = ChannelPool(self.store, host_only=host_only)
            return self._channels[host_only]

    def close(self) -> None:
        self._quiet = True
        self._nixl.close()
        self._channels = {}
