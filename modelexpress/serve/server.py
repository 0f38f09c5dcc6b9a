"""A worker's control port and data port. They serve all its shares, and answer the calls of proto/peer.proto."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import grpc

from modelexpress.access import tokens
from modelexpress.errors import BusyError, RegistryError, SourceError, TransportError
from modelexpress.pieces.overlap import Placement
from modelexpress.pieces.store import PieceStore
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.client.trust import Trust
from modelexpress.registry.rpc import add_port, server_options
from modelexpress.serve import metrics
from modelexpress.serve.leases import Leases
from modelexpress.serve.parts import PartList
from modelexpress.settings import Address
from modelexpress.threads import DaemonExecutor
from modelexpress.transport.contract import Exporter
from modelexpress.transport.ports import bind_address, first_free
from modelexpress.transport.tcp.server import TcpServer
from modelexpress.wire import access_pb2, access_pb2_grpc, peer_pb2_grpc
from modelexpress.wire import peer_pb2 as pb

# Each lease is an open call, and a trainer's rank 0 has another for each rank that is pulling.
_MOST_CALLS = 20_000


class Served(NamedTuple):
    """What the server needs of one share."""

    description: pb.Description
    store: PieceStore
    leases: Leases
    exporters: Sequence[Exporter]
    is_intact: Callable[[], bool]
    parts: PartList | None
    notes: Mapping[str, str]


class Server:
    def __init__(self, registry: Connection, tcp: TcpServer, trust: Trust, largest_request: int) -> None:
        self.shares: dict[str, Served] = {}  # By worker id.
        self.at_work: set[str] = set()  # The owners of the storage claims that are advancing in this process.
        self._tcp = tcp
        self.grpc = grpc.server(
            DaemonExecutor(),  # type: ignore[arg-type]
            options=server_options(largest_request),
            maximum_concurrent_rpcs=_MOST_CALLS,
        )
        peer_pb2_grpc.add_PeerServiceServicer_to_server(_PeerService(self, trust), self.grpc)  # type: ignore[arg-type]
        access_pb2_grpc.add_GreetingServiceServicer_to_server(self, self.grpc)  # type: ignore[arg-type]
        self._registry, self._settings, self._keyring = registry, trust.settings, trust.keyring
        self._lock = threading.Lock()
        self.endpoint, self._closed = "", threading.Event()

    def listen(self) -> str:
        """Returns our endpoint. The ports open only now, because our address needs the registry's name to resolve."""
        if self.endpoint:
            return self.endpoint
        host = self._registry.worker_host()
        _, address = bind_address(host)

        def bind(port: int) -> int:
            try:
                return add_port(self.grpc, Address(address, port), self._settings)
            except RuntimeError:
                raise OSError(f"port {port} is in use") from None

        with self._lock:
            if self._closed.is_set():
                raise TransportError("this worker has been closed")
            if not self.endpoint:
                self._tcp.listen(host)
                port = first_free(self._settings.worker_grpc_port, bind)
                self.grpc.start()
                self.endpoint = str(Address(host, port))
                if tokens.is_service_account(self._settings):
                    DaemonExecutor().submit(self._keyring.keep_fresh, self._closed)
            return self.endpoint

    def Greet(self, greeting: access_pb2.Greeting, context: grpc.ServicerContext) -> access_pb2.Proofs:
        try:
            return self._keyring.answer(greeting, self.endpoint)
        except RegistryError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self.grpc.stop(None)


def check_call(context: grpc.ServicerContext, trust: Trust, *, is_for_us: bool) -> None:
    token, settings = tokens.shown(context.invocation_metadata()), trust.settings
    if tokens.tokens(settings) and not (tokens.is_ours(token, settings) or trust.keyring.admits(token)):
        context.abort(grpc.StatusCode.UNAUTHENTICATED, tokens.REFUSAL)
    if not is_for_us:
        context.abort(grpc.StatusCode.NOT_FOUND, "it has withdrawn, or another worker now has its port")


class _PeerService:
    def __init__(self, server: Server, trust: Trust) -> None:
        self._shares, self._at_work, self._trust = server.shares, server.at_work, trust

    def _share(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> Served:
        share = self._shares.get(request.worker_id)
        check_call(context, self._trust, is_for_us=share is not None)
        served = cast(Served, share)
        if served.parts and served.parts.has_moved and not request.parts_version:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "its experts have moved, so it shares only by part")
        return served

    def Describe(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> pb.Description:
        return self._share(request, context).description

    def GetLayout(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> pb.Layout:
        return self._share(request, context).store.layout.to_wire()

    def GetRecord(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> pb.Record:
        share = self._share(request, context)
        return pb.Record(
            description=share.description,
            layout=share.store.layout.to_wire(),
            placement=Placement.of(share.store).to_wire(),
            parts=share.parts.to_wire(pb.PartsRequest(outline=True)) if share.parts else None,
            notes=share.notes,
        )

    def GetParts(self, request: pb.PartsRequest, context: grpc.ServicerContext) -> pb.Parts:
        parts = share.parts if (share := self._shares.get(request.worker_id)) else None
        check_call(context, self._trust, is_for_us=parts is not None)
        return cast(PartList, parts).to_wire(request)

    def IsAtWork(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> pb.Nothing:
        check_call(context, self._trust, is_for_us=request.worker_id in self._at_work)
        return pb.Nothing()

    def ReportReading(self, request: pb.Reading, context: grpc.ServicerContext) -> pb.Nothing:
        share = self._shares.get(request.worker_id)
        check_call(context, self._trust, is_for_us=True)
        if share:
            share.leases.note_reading()
        if request.transport in metrics.SERVED:
            metrics.SERVED[request.transport].inc(request.bytes)
        return pb.Nothing()

    def Lease(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> Iterator[pb.LeaseEvent]:
        share = self._share(request, context)
        if not share.is_intact():
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "its weights were freed or moved")
        with contextlib.ExitStack() as stack:
            try:
                lost = share.parts.lost_since(request.parts_version) if share.parts and request.parts_version else None
                lease = stack.enter_context(share.leases.hold(context.cancel, lost))
            except SourceError as error:
                codes = grpc.StatusCode
                context.abort(codes.ABORTED if isinstance(error, BusyError) else codes.FAILED_PRECONDITION, str(error))
            if not context.add_callback(lambda: share.leases.leave(lease)):
                return
            grant = pb.Grant()
            for exporter in share.exporters:
                stack.enter_context(exporter.admit(grant))
            yield pb.LeaseEvent(grant=grant)
            yield from share.leases.events(lease)
