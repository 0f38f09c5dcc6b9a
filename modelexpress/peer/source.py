"""The reader's side of proto/peer.proto."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import Any

import grpc

from modelexpress.errors import SettingsError, SourceError
from modelexpress.peer.threads import DaemonExecutor
from modelexpress.registry.rpc import credentials, explain, open_channel
from modelexpress.settings import Address, Settings
from modelexpress.weights.layout import Layout
from modelexpress.weights.manifest import Manifest
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2 as pb
from modelexpress.wire.peer_pb2_grpc import PeerServiceStub

ANSWER_SECONDS = 2


class Source:
    """A worker that has just answered. No native code is pointed at one that has not."""

    def __init__(self, worker_id: str, endpoint: str, settings: Settings) -> None:
        try:
            self.address = Address.parse(endpoint)
        except SettingsError:
            raise SourceError(f"its record has no usable endpoint ({endpoint!r})") from None
        self.worker_id = worker_id
        self._request = pb.ShareRequest(worker_id=worker_id)
        self._metadata = credentials(settings)
        with self._stub() as stub:
            self.description: pb.Description = stub.Describe(self._request, ANSWER_SECONDS, self._metadata)
        self.manifest = Manifest.from_wire(self.description.manifest)

    def __str__(self) -> str:
        return f"source {self.worker_id}"

    def check_layout(self, weights: Weights) -> None:
        if self.manifest.layout_digest != weights.layout.digest:
            with self._stub() as stub:
                layout = Layout.from_wire(stub.GetLayout(self._request, ANSWER_SECONDS, self._metadata))
            raise SourceError(f"its layout differs: {weights.layout.first_difference(layout)}")
        weights.scalar_writes(self.manifest)

    @contextlib.contextmanager
    def lease(self) -> Iterator[tuple[pb.Grant, Future[str]]]:
        """Yields the grant, and a future that says why the lease ended early."""
        with self._stub() as stub:
            events = stub.Lease(self._request, metadata=self._metadata)
            try:
                try:
                    first = DaemonExecutor().submit(next, events, pb.LeaseEvent()).result(ANSWER_SECONDS)
                except FutureTimeoutError:
                    raise SourceError("it did not answer (no lease in time)") from None
                yield first.grant, DaemonExecutor().submit(_await_end, events)
            finally:
                events.cancel()

    @contextlib.contextmanager
    def _stub(self) -> Iterator[Any]:
        try:
            with open_channel(self.address) as channel:
                yield PeerServiceStub(channel)
        except grpc.RpcError as error:
            raise SourceError(f"it did not answer ({explain(error)})") from None


def _await_end(events: Iterator[pb.LeaseEvent]) -> str:
    try:
        next(events, None)
    except grpc.RpcError as error:
        return f"it went away ({explain(error)})"
    return "it withdrew"
