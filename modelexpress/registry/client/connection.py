"""The registry's client."""

import math
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import grpc

from modelexpress import p2p_pb2 as pb
from modelexpress.access import tls
from modelexpress.access.hosts import host_to_serve_on, our_address_towards
from modelexpress.access.tokens import credentials
from modelexpress.errors import OutageError, RegistryError, TokenError
from modelexpress.identity.source import SourceIdentity
from modelexpress.p2p_pb2_grpc import P2pServiceStub
from modelexpress.registry.convert import to_wire
from modelexpress.registry.rpc import explain, open_channel
from modelexpress.settings import DEFAULT_REGISTRY_PORT, Address, Settings
from modelexpress.wire.access_pb2_grpc import KeyServiceStub
from modelexpress.wire.model_pb2_grpc import ModelServiceStub
from modelexpress.wire.swarm_pb2 import AttendRequest
from modelexpress.wire.swarm_pb2_grpc import SwarmServiceStub

_Identity = SourceIdentity | pb.SourceIdentity
_Status: TypeAlias = pb.SourceStatus.ValueType
_LOCAL = f"localhost:{DEFAULT_REGISTRY_PORT}"
_PATIENCE_WHEN_DOWN = 0.3
# Time for another registry replica to take over, or for the store to restart. A start may lose 5 s in all.
_RETRY_SECONDS = 3
_LONGEST_TIMEOUT = 20
# gRPC gives the last two to a call that a proxy or a dying server breaks off. No refusal of ours has them.
_OUTAGES = [grpc.StatusCode[name] for name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "INTERNAL", "UNKNOWN")]


class Connection:
    """Calls the registry with a deadline, and remembers whether it answered."""

    def __init__(self, address: Address, settings: Settings, timeout: float) -> None:
        """`timeout` is for one attempt, while the registry answers quickly."""
        self.address = address
        self.timeout = self._least_timeout = timeout
        self.is_down = self.has_answered = False
        self.silent_since = -math.inf  # When the first of the calls that have gone unanswered began.
        self._settings = settings
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        # Unusable secrets are reported at once.
        credentials(settings)
        tls.for_client(settings)

    @property
    def patience(self) -> float:
        """How long a start or a stop may wait. It is short once the registry has already kept one waiting."""
        return _PATIENCE_WHEN_DOWN if self.is_down else max(self.timeout, _RETRY_SECONDS)

    def call(self, method: str, request: object, timeout: float | None = None) -> Any:
        return self._call(P2pServiceStub, method, request, timeout)

    def call_swarm(self, method: str, request: object, timeout: float | None = None) -> Any:
        """None from a registry that has only upstream's four calls."""
        return self._call(SwarmServiceStub, method, request, timeout)

    def call_keys(self, method: str, request: object, timeout: float | None = None) -> Any:
        """None from a registry that has no keys for workers."""
        return self._call(KeyServiceStub, method, request, timeout)

    def call_models(self, method: str, request: object, timeout: float | None = None) -> Any:
        """None from a registry that does not know the call."""
        return self._call(ModelServiceStub, method, request, timeout)

    def stream_models(self, method: str, request: object) -> Iterator[Any]:
        """It has no deadline, since a download may take hours."""
        call = getattr(ModelServiceStub(self._open()), method)(request, metadata=credentials(self._settings))
        try:
            yield from call
        except grpc.RpcError as error:
            self._channel = None
            kind = OutageError if error.code() in _OUTAGES else RegistryError
            raise kind(f"the registry at {self.address} did not finish the call ({explain(error)})") from None
        finally:
            call.cancel()

    def attend(self, request: AttendRequest) -> "grpc.Future[Any]":
        """Opens the call that lasts for as long as both sides live."""
        return SwarmServiceStub(self._open()).Attend.future(request, metadata=credentials(self._settings))

    def _open(self) -> grpc.Channel:
        with self._lock:
            self._channel = self._channel or open_channel(self.address, self._settings)
            return self._channel

    def _call(self, stub: type, method: str, request: object, timeout: float | None) -> Any:
        """Every call may safely be repeated."""
        started, patience, pause, cause = time.monotonic(), timeout or self.patience, 0.01, ""
        retry_until = started + (0 if self.is_down else min(patience, _RETRY_SECONDS))
        while True:
            asked_at = time.monotonic()
            allowed = min(timeout or self.timeout, started + patience - time.monotonic())
            try:
                response = getattr(stub(self._open()), method)(request, allowed, credentials(self._settings))
                break
            except grpc.RpcError as error:
                code, cause = error.code(), cause or explain(error)
                if code == grpc.StatusCode.UNIMPLEMENTED and stub is not P2pServiceStub:
                    response = None
                    break
                if code not in _OUTAGES:
                    self.is_down = False
                    refusal = TokenError if code == grpc.StatusCode.UNAUTHENTICATED else RegistryError
                    raise refusal(f"the registry at {self.address} refused the call ({explain(error)})") from None
            # A channel that has failed refuses calls until its back-off ends. A new one may reach another replica.
            self._channel = None
            if time.monotonic() + pause >= retry_until:
                self.silent_since, self.is_down = self.silent_since if self.is_down else started, True
                raise OutageError(f"the registry at {self.address} is unreachable ({cause})")
            time.sleep(pause)
            pause = min(2 * pause, 0.3)
        self.is_down, self.has_answered = False, True
        # A slow answer shows a queue. Giving up on the next call, and connecting again, would lengthen it.
        self.timeout = max(self._least_timeout, min(4 * (time.monotonic() - asked_at), _LONGEST_TIMEOUT))
        return response

    def worker_host(self) -> str:
        """Where this worker listens, and where it tells others to reach it."""
        return host_to_serve_on(self._settings.worker_host or self._local_host(), self._settings)

    def _local_host(self) -> str:
        """The address of ours that routes to the registry."""
        try:
            routes = socket.getaddrinfo(self.address.host, self.address.port, type=socket.SOCK_DGRAM)
            family, _, _, _, address = min(routes, key=lambda route: route[0] != socket.AF_INET)
            return our_address_towards(family, address)
        except (OSError, UnicodeError) as error:
            raise RegistryError(f"there is no route to the registry at {self.address}: {error}") from None

    def close(self) -> None:
        with self._lock:
            if self._channel:
                self._channel.close()
            self._channel = None


def for_commands(settings: Settings) -> Connection:
    """With no address set, the one at which `modelexpress serve` listens."""
    return Connection(Address.parse(settings.server_address or _LOCAL), settings, timeout=10)


class MxClient:
    """The registry's four calls, over the messages of `modelexpress.p2p_pb2`."""

    def __init__(self, server_url: str | None = None) -> None:
        settings = Settings(server_address=server_url) if server_url else Settings()
        self.server_url = settings.server_address or _LOCAL
        self._connection = Connection(Address.parse(self.server_url), settings, timeout=30)

    def _call(self, method: str, request: object) -> Any:
        return self._connection.call(method, request, self._connection.timeout)

    def publish_metadata(self, identity: _Identity, worker: pb.WorkerMetadata, worker_id: str) -> str:
        """Returns the `mx_source_id`."""
        request = pb.PublishMetadataRequest(identity=to_wire(identity), worker=worker, worker_id=worker_id)
        response = self._call("PublishMetadata", request)
        if not response.success:
            raise RegistryError(f"the registry refused the record: {response.message}")
        return str(response.mx_source_id)

    def list_sources(
        self, identity: _Identity | None = None, status_filter: _Status | None = None
    ) -> pb.ListSourcesResponse:
        request = pb.ListSourcesRequest(identity=to_wire(identity) if identity else None, status_filter=status_filter)
        response: pb.ListSourcesResponse = self._call("ListSources", request)
        return response

    def get_metadata(self, mx_source_id: str, worker_id: str) -> pb.GetMetadataResponse:
        request = pb.GetMetadataRequest(mx_source_id=mx_source_id, worker_id=worker_id)
        response: pb.GetMetadataResponse = self._call("GetMetadata", request)
        return response

    def update_status(
        self, mx_source_id: str, worker_id: str, worker_rank: int, status: _Status, source_load: float | None = None
    ) -> bool:
        """False if the registry has no such record."""
        request = pb.UpdateStatusRequest(
            mx_source_id=mx_source_id,
            worker_id=worker_id,
            worker_rank=worker_rank,
            status=status,
            source_load=source_load,
        )
        return bool(self._call("UpdateStatus", request).success)

    def close(self) -> None:
        self._connection.close()
