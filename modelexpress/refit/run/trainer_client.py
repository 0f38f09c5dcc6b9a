"""The reader's side of proto/refit.proto."""

import contextlib
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import Any

from modelexpress import limits
from modelexpress.errors import SourceError
from modelexpress.pull.peer_client import ANSWER_SECONDS, PeerClient
from modelexpress.refit import packing
from modelexpress.refit.slices import OwnedSlice
from modelexpress.threads import DaemonExecutor
from modelexpress.wire import refit_pb2 as pb
from modelexpress.wire.refit_pb2_grpc import TrainerServiceStub


class TrainerClient(PeerClient):
    """One rank of a trainer."""

    def _call(self, method: str, request: object, timeout: float) -> Any:
        with self._stub(TrainerServiceStub) as stub:
            return getattr(stub, method)(request, timeout, self._credentials)

    def status(self, caller: pb.TrainerStatus | None = None) -> pb.TrainerStatus:
        request = pb.TrainerRequest(worker_id=self.worker_id, caller=caller)
        status: pb.TrainerStatus = self._call("GetStatus", request, self._settings.stall_timeout)
        if not status.rank < status.world_size <= limits.RECORDS:
            raise SourceError(f"it claims to be rank {status.rank} of {status.world_size}")
        return status

    def slices(self, digest: str) -> list[OwnedSlice]:
        request = pb.TrainerRequest(worker_id=self.worker_id)
        inventory = self._call("GetInventory", request, self._settings.refit_timeout)
        if packing.digest(inventory) != digest:
            raise SourceError("it has gone on to other tensors")
        return packing.inventory_from_wire(inventory)

    def digests(self, publish_id: str, *, group: str = "", cuts: Sequence[packing.Cut] = ()) -> pb.Digests:
        wire = packing.cuts_to_wire(cuts)
        request = pb.DigestsRequest(worker_id=self.worker_id, publish_id=publish_id, group=group, cuts=wire)
        answer: pb.Digests = self._call("GetDigests", request, self._settings.refit_timeout)
        if len(answer.of_cuts) != len(cuts):
            raise SourceError("its digests do not fit the request")
        return answer

    def order(self, publish_id: str, items: Sequence[pb.OrderRequest.Item]) -> Sequence[pb.OrderResponse.Item]:
        for sent in ([pb.OrderRequest.Item(key=item.key, base=item.base) for item in items], items):
            request = pb.OrderRequest(worker_id=self.worker_id, publish_id=publish_id, items=sent)
            answer: pb.OrderResponse = self._call("Order", request, self._settings.refit_timeout)
            if len(answer.items) == len(items):
                return answer.items
        raise SourceError("its answer does not fit the order")

    def wait_for_readers(self, version: str, collector: str) -> list[str]:
        request = pb.WaitRequest(worker_id=self.worker_id, version=version, collector=collector)
        # A little longer than a pull may take, so that one which runs out of time can say so.
        return list(self._call("WaitForReaders", request, self._settings.refit_timeout + ANSWER_SECONDS).failures)

    @contextlib.contextmanager
    def hold_version(self, version: str, reader: str) -> Iterator[None]:
        """The trainer knows of the pull on entry, and learns on exit how it ended."""
        outbox: queue.SimpleQueue[pb.Hold | None] = queue.SimpleQueue()
        outbox.put(pb.Hold(worker_id=self.worker_id, version=version, reader=reader))
        with self._stub(TrainerServiceStub) as stub:
            answers = stub.HoldVersion(iter(outbox.get, None), metadata=self._credentials)
            failure = ""
            try:
                try:
                    DaemonExecutor().submit(next, answers, None).result(self._settings.stall_timeout)
                except FutureTimeoutError:
                    raise SourceError("it did not answer") from None
                yield
            except BaseException as error:
                failure = str(error) or type(error).__name__
                raise
            finally:
                outbox.put(pb.Hold(failure=failure))
                outbox.put(None)
                with contextlib.suppress(FutureTimeoutError):
                    DaemonExecutor().submit(list, answers).exception(ANSWER_SECONDS)
