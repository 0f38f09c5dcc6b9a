"""Keeps one source's record, and its place in its swarm, in the registry."""

import logging
import random
import threading
from collections.abc import Callable

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import ModelExpressError, RegistryError
from modelexpress.registry.client.connection import Connection
from modelexpress.wire.swarm_pb2 import SyncRequest

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_FAREWELL_SECONDS = 0.5
# Nobody waits for a later heartbeat, and giving up on a registry that is only busy would add to its work.
_PATIENCE_SECONDS = 10
_LONGEST_DELAY = 30


class Heartbeat:
    """Publishes in the background, so that a missing registry holds up nothing and a new one learns of us."""

    def __init__(
        self, registry: Connection, record: Callable[[], tuple[pb.PublishMetadataRequest, SyncRequest]], interval: float
    ) -> None:
        self._registry = registry
        self._record = record
        self._interval = interval
        self._asked_delay = 0.0
        self._beat: pb.UpdateStatusRequest | None = None
        self._member: SyncRequest | None = None
        self._tried = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mx-heartbeat", daemon=True)
        self._thread.start()
        self._tried.wait(registry.patience)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(self._registry.patience)

    def _run(self) -> None:
        failure = ""
        while not self._stopping.is_set():
            try:
                self._announce()
                failure = ""
            except ModelExpressError as error:
                if not failure and not self._stopping.is_set():
                    log.warning("others cannot find this worker for now, and it keeps trying: %s", error)
                failure = str(error)
            self._tried.set()
            # After an outage, a large fleet must not come back all at once.
            asked = self._asked_delay * (random.random() if failure else 1)
            self._stopping.wait(max(min(self._interval, _RETRY_SECONDS) if failure else self._interval, asked))
        if self._beat and self._member:
            self._beat.status, self._member.state = pb.SOURCE_STATUS_STALE, SyncRequest.GONE
            try:
                self._registry.call("UpdateStatus", self._beat, _FAREWELL_SECONDS)
                self._registry.call_swarm("Sync", self._member, _FAREWELL_SECONDS)
            except RegistryError as error:
                log.debug("the record is left to expire: %s", error)

    def _announce(self) -> None:
        record, self._member = self._record()
        self._member.heartbeat = self._beat is not None
        registry = self._registry
        patience = _PATIENCE_SECONDS if self._tried.is_set() else registry.timeout
        # First, so that whoever finds the record can also be assigned to us.
        answer = registry.call_swarm("Sync", self._member, patience)
        self._asked_delay = min(answer.heartbeat_delay, _LONGEST_DELAY) if answer else 0
        if self._beat and (answer.listed if answer else registry.call("UpdateStatus", self._beat, patience).success):
            return
        response = registry.call("PublishMetadata", record, patience)
        if not response.success:
            raise RegistryError(f"the registry refused the record: {response.message}")
        self._beat = pb.UpdateStatusRequest(
            mx_source_id=response.mx_source_id,
            worker_id=record.worker_id,
            worker_rank=record.worker.worker_rank,
            status=record.worker.status,
        )
