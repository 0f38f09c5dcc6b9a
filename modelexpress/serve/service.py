"""The source's side of proto/peer.proto."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import grpc

from modelexpress.access import tokens
from modelexpress.errors import BusyError
from modelexpress.pieces.layout import Layout
from modelexpress.registry.rpc import add_port, server_options
from modelexpress.serve.leases import MOST_LEASES, Leases
from modelexpress.settings import Address, Settings
from modelexpress.threads import DaemonExecutor
from modelexpress.transport.contract import Exporter
from modelexpress.transport.ports import bind_address, first_free
from modelexpress.wire import peer_pb2 as pb
from modelexpress.wire import peer_pb2_grpc

_LARGEST_REQUEST = 8 << 10  # A request holds only a worker id.


class Service:
    """A gRPC server of a worker's."""

    def __init__(self, worker_id: str, settings: Settings, largest_request: int, most_calls: int) -> None:
        self._worker_id, self._settings = worker_id, settings
        self._server = grpc.server(
            DaemonExecutor(),  # type: ignore[arg-type]
            options=server_options(largest_request),
            maximum_concurrent_rpcs=most_calls,
        )

    def listen(self, host: str) -> int:
        _, address = bind_address(host)

        def bind(port: int) -> int:
            try:
                return add_port(self._server, Address(address, port), self._settings)
            except RuntimeError:
                raise OSError(f"port {port} is in use") from None

        port = first_free(self._settings.worker_grpc_port, bind)
        self._server.start()
        return port

    def close(self) -> None:
        self._server.stop(None)

    def _check(self, worker_id: str, context: grpc.ServicerContext) -> None:
        if not tokens.is_allowed(self._settings, context.invocation_metadata()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, tokens.REFUSAL)
        # A dead worker's port may since have gone to another, with other weights.
        if worker_id != self._worker_id:
            context.abort(grpc.StatusCode.NOT_FOUND, "another worker now has its port")


class PeerService(Service):
    def __init__(
        self,
        worker_id: str,
        description: pb.Description,
        layout: Layout,
        leases: Leases,
        exporters: Sequence[Exporter],
        is_intact: Callable[[], bool],
        settings: Settings,
    ) -> None:
        super().__init__(worker_id, settings, _LARGEST_REQUEST, 4 * MOST_LEASES)
        self._description, self._layout, self._leases, self._exporters = description, layout, leases, exporters
        self._is_intact = is_intact
        peer_pb2_grpc.add_PeerServiceServicer_to_server(self, self._server)  # type: ignore[arg-type]

    def Describe(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> pb.Description:
        self._check(request.worker_id, context)
        return self._description

    def GetLayout(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> pb.Layout:
        self._check(request.worker_id, context)
        return self._layout.to_wire()

    def Lease(self, request: pb.ShareRequest, context: grpc.ServicerContext) -> Iterator[pb.LeaseEvent]:
        self._check(request.worker_id, context)
        if not self._is_intact():
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "its weights were freed or moved")
        with contextlib.ExitStack() as stack:
            try:
                lease = stack.enter_context(self._leases.hold())
            except BusyError as error:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
            if not context.add_callback(lambda: self._leases.leave(lease)):
                return
            grant = pb.Grant()
            for exporter in self._exporters:
                stack.enter_context(exporter.admit(grant))
            yield pb.LeaseEvent(grant=grant)
            yield from self._leases.events(lease)
