"""The reader's side of proto/peer.proto."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from modelexpress import limits, p2p_pb2
from modelexpress.access.tls import PEER_NAME
from modelexpress.access.tokens import Metadata
from modelexpress.errors import BusyError, ConnectionLostError, IdentityError, SettingsError, SourceError
from modelexpress.identity.difference import difference_text
from modelexpress.identity.source import SourceIdentity
from modelexpress.pieces.layout import Layout
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.overlap import Overlap
from modelexpress.pieces.store import PieceStore
from modelexpress.registry.client.trust import Trust
from modelexpress.registry.convert import from_wire
from modelexpress.registry.rpc import explain, open_channel
from modelexpress.settings import Address
from modelexpress.text import plain
from modelexpress.threads import DaemonExecutor
from modelexpress.wire import peer_pb2 as pb
from modelexpress.wire.peer_pb2_grpc import PeerServiceStub

ANSWER_SECONDS = 2
_REPORT_SECONDS = 0.5
_PARTS_SECONDS = 5  # The answer may have a few megabytes.
_ERRORS = {grpc.StatusCode.UNAVAILABLE: ConnectionLostError, grpc.StatusCode.ABORTED: BusyError}


class Lease(NamedTuple):
    grant: pb.Grant
    availability: Iterator[pb.Availability]  # Raises SourceError when the lease ends.
    report: Callable[[str, int], None]  # Tells the source how many more bytes we have taken, and by which transport.


class PeerClient:
    """Another worker's peer service. No native code is pointed at it before it has granted a lease."""

    def __init__(self, worker_id: str, endpoint: str, trust: Trust, overlap: Overlap | None = None) -> None:
        """`overlap` is what it holds, if it is not a whole copy."""
        self.worker_id, self.endpoint, self.overlap = worker_id, endpoint, overlap
        self._request = pb.ShareRequest(worker_id=worker_id, parts_version=overlap.version if overlap else 0)
        self._trust, self._settings = trust, trust.settings
        self._credentials: Metadata = ()

    def __str__(self) -> str:
        return f"source {plain(self.worker_id)}"

    @property
    def address(self) -> Address:
        try:
            return Address.parse(self.endpoint)
        except SettingsError:
            raise SourceError(f"its record has no usable endpoint ({self.endpoint[:100]!r})") from None

    @contextlib.contextmanager
    def lease(self) -> Iterator[Lease]:
        with self._stub() as stub:
            # Nobody can stand in for the source of a part, such as a trainer's rank, so a busy one gets longer.
            patience = ANSWER_SECONDS if not self.overlap else max(ANSWER_SECONDS, 2 * self._settings.stall_timeout)
            events = stub.Lease(self._request, metadata=self._credentials)
            try:
                try:
                    first = DaemonExecutor().submit(next, events, pb.LeaseEvent()).result(patience)
                except FutureTimeoutError:
                    raise SourceError("it did not answer (no lease in time)") from None
                yield Lease(first.grant, _availability(events), functools.partial(self._report, stub))
            finally:
                events.cancel()

    def _report(self, stub: Any, transport: str, nbytes: int) -> None:
        reading = pb.Reading(worker_id=self.worker_id, transport=transport, bytes=nbytes)
        with contextlib.suppress(grpc.RpcError):  # The lease and the link notice a source that has failed.
            stub.ReportReading(reading, _REPORT_SECONDS, self._credentials)

    def parts(self, **wanted: bool) -> pb.Parts:
        """`wanted` are the flags of the request."""
        with self._stub() as stub:
            request = pb.PartsRequest(worker_id=self.worker_id, **wanted)
            answer: pb.Parts = stub.GetParts(request, _PARTS_SECONDS, self._credentials)
        limits.check("its number of parts", len(answer.parts), limits.PIECES, SourceError)
        return answer

    def record(self) -> pb.Record:
        with self._stub() as stub:
            answer: pb.Record = stub.GetRecord(self._request, _PARTS_SECONDS, self._credentials)
        return answer

    def check_trust_early(self) -> None:
        """Asks the registry now what we would need to know about this worker during an outage."""
        with contextlib.suppress(SourceError):
            self._trust.require(self.address.host)

    def is_at_work(self) -> bool:
        """For a client that is named after the owner of a storage claim."""
        with contextlib.suppress(SourceError), self._stub() as stub:
            stub.IsAtWork(self._request, ANSWER_SECONDS, self._credentials)
            return True
        return False

    @contextlib.contextmanager
    def _stub(self, service: type = PeerServiceStub) -> Iterator[Any]:
        self._trust.require(self.address.host)
        with _translated("it did not answer"), open_channel(self.address, self._settings, PEER_NAME) as channel:
            self._credentials = self._trust.keyring.credentials_for(channel, self.endpoint, ANSWER_SECONDS)
            yield service(channel)


class Source(PeerClient):
    """A worker that has just said what it holds."""

    def __init__(self, worker_id: str, endpoint: str, trust: Trust) -> None:
        super().__init__(worker_id, endpoint, trust)
        with self._stub() as stub:
            self.description: pb.Description = stub.Describe(self._request, ANSWER_SECONDS, self._credentials)
        self.manifest = Manifest.from_wire(self.description.manifest)

    def check_identity(self, identity: SourceIdentity, rank: int) -> None:
        if (self.description.mx_source_id, self.description.rank) != (identity.mx_source_id, rank):
            raise SourceError("it holds another shard than its record says")
        try:
            theirs = from_wire(p2p_pb2.SourceIdentity.FromString(self.description.identity))
        except (DecodeError, IdentityError):
            raise SourceError("it does not state its exact identity") from None
        if theirs != identity:
            raise SourceError(f"its id is ours, but it differs in {difference_text(identity, theirs)}")

    def check_layout(self, weights: PieceStore) -> None:
        if self.manifest.layout_digest != weights.layout.digest:
            with self._stub() as stub:
                layout = Layout.from_wire(stub.GetLayout(self._request, ANSWER_SECONDS, self._credentials))
            raise SourceError(f"its layout differs: {weights.layout.first_difference(layout)}")
        weights.scalar_writes(self.manifest)


def _availability(events: Iterator[pb.LeaseEvent]) -> Iterator[pb.Availability]:
    with _translated("it went away"):
        for event in events:
            if event.revoked:
                break
            if event.HasField("availability"):
                availability = event.availability
                if not (
                    availability.reader_index < availability.reader_count <= 1024
                    and availability.pace >= 0
                    and len(availability.have) <= limits.PIECES // 8
                ):
                    raise SourceError("its availability is malformed")
                yield availability
    raise SourceError("it withdrew")


@contextlib.contextmanager
def _translated(what: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.FAILED_PRECONDITION):
            what = "it refused us"
        raise _ERRORS.get(error.code(), SourceError)(f"{what} ({explain(error)})") from None
