"""The trainer's side of proto/refit.proto."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

import grpc

from modelexpress import limits
from modelexpress.errors import ModelExpressError
from modelexpress.refit.trainer.history import PartnerHistory
from modelexpress.refit.trainer.store import TrainerStore
from modelexpress.registry.client.trust import Trust
from modelexpress.serve.server import check_call
from modelexpress.wire import refit_pb2 as pb

_FAILURES_KEPT = 64


class _Failure(NamedTuple):
    version: str
    text: str
    collectors: set[str]


class TrainerService:
    def __init__(self, worker_id: str, store: TrainerStore, history: PartnerHistory, trust: Trust) -> None:
        self._worker_id, self._trust = worker_id, trust
        self._store, self._history = store, history
        self._changed = threading.Condition()
        self._pulling: Counter[str] = Counter()  # By version.
        self._failures: deque[_Failure] = deque(maxlen=_FAILURES_KEPT)

    def _check(self, worker_id: str, context: grpc.ServicerContext) -> None:
        check_call(context, self._trust, is_for_us=worker_id == self._worker_id)

    def GetStatus(self, request: pb.TrainerRequest, context: grpc.ServicerContext) -> pb.TrainerStatus:
        self._check(request.worker_id, context)
        self._history.note(request.caller)
        return self._history.added_to(self._store.status)

    def GetInventory(self, request: pb.TrainerRequest, context: grpc.ServicerContext) -> pb.Inventory:
        self._check(request.worker_id, context)
        return self._store.inventory

    def GetDigests(self, request: pb.DigestsRequest, context: grpc.ServicerContext) -> pb.Digests:
        self._check(request.worker_id, context)
        try:
            return self._store.digests(request)
        except ModelExpressError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def Order(self, request: pb.OrderRequest, context: grpc.ServicerContext) -> pb.OrderResponse:
        self._check(request.worker_id, context)
        try:
            return pb.OrderResponse(items=self._store.order(request.publish_id, request.items))
        except ModelExpressError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def HoldVersion(self, messages: Iterator[pb.Hold], context: grpc.ServicerContext) -> Iterator[pb.Hold]:
        hello = next(messages, pb.Hold())
        self._check(hello.worker_id, context)
        version, failure = hello.version[: limits.STRING_LENGTH], "it went away"
        with self._changed:
            self._pulling[version] += 1
        try:
            yield pb.Hold()
            failure = next(messages, pb.Hold(failure=failure)).failure
        finally:
            with self._changed:
                self._pulling -= Counter([version])
                if failure and hello.reader:
                    self._failures.append(
                        _Failure(version, f"{hello.reader}: {failure}"[: limits.STRING_LENGTH], set())
                    )
                self._changed.notify_all()

    def WaitForReaders(self, request: pb.WaitRequest, context: grpc.ServicerContext) -> pb.WaitResponse:
        self._check(request.worker_id, context)
        with self._changed:
            while self._pulling[request.version] and context.is_active():
                self._changed.wait(1)
            answer, collector = pb.WaitResponse(), request.collector[: limits.STRING_LENGTH]
            for version, text, collectors in self._failures if collector else ():
                if version == request.version and collector not in collectors:
                    collectors.add(collector)
                    answer.failures.append(text)
            return answer
