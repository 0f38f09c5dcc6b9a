"""Keeps a worker's records, and their places in their swarms, in the registry."""

import logging
import random
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import ModelExpressError, RegistryError
from modelexpress.registry import labels
from modelexpress.registry.client.connection import Connection
from modelexpress.swarm.timing import HEARTBEAT_PATIENCE
from modelexpress.version import VERSION
from modelexpress.wire.swarm_pb2 import AttendRequest, RecordName, SyncRequest

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_FAREWELL_SECONDS = 0.5
_LONGEST_DELAY = 30
# A proxy may break every open call at once, and must not make us spin.
_LEAST_SECONDS_BETWEEN = 0.25

Records = Callable[[], tuple[pb.PublishMetadataRequest, SyncRequest]]


@dataclass(eq=False)
class _Listing:
    records: Records
    since: float = field(default_factory=time.time)
    due: float = 0
    member: SyncRequest | None = None  # Set once the record has been published.
    presence_call: "grpc.Future[Any] | None" = None
    is_ending: bool = False
    tried: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)


class Heartbeat:
    """Publishes in the background, so that a missing registry holds up nothing and a new one learns of us.

    One thread makes all the calls, so a record's goodbye always follows its last heartbeat.
    """

    def __init__(self, registry: Connection, interval: float) -> None:
        self._registry, self._interval = registry, interval
        self._listings: list[_Listing] = []
        self._changed = threading.Condition()
        self._asked_delay = 0.0
        self._is_failing = False

    def keep_listed(self, records: Records) -> Callable[[], None]:
        """Returns, after the first try at publishing, a function that ends the listing."""
        listing = _Listing(records)
        with self._changed:
            if not self._listings:
                threading.Thread(target=self._run, name="mx-heartbeat", daemon=True).start()
            self._listings.append(listing)
            self._changed.notify()
        listing.tried.wait(self._registry.patience)

        def end() -> None:
            listing.is_ending = True
            self._hasten(listing, 0)
            listing.ended.wait(self._registry.patience)

        return end

    def _hasten(self, listing: _Listing, due: float) -> None:
        with self._changed:
            listing.due = min(listing.due, due)
            self._changed.notify()

    def _run(self) -> None:
        """Ends with the last listing."""
        has_listings = True
        while has_listings:
            with self._changed:
                while (listing := min(self._listings, key=lambda listing: listing.due)).due > time.monotonic():
                    self._changed.wait(listing.due - time.monotonic())
                listing.due = float("inf")
            if listing.is_ending:
                self._say_goodbye(listing)
                with self._changed:
                    self._listings.remove(listing)
                    has_listings = bool(self._listings)
                listing.ended.set()
            else:
                delay = self._beat(listing)
                self._hasten(listing, time.monotonic() + delay)
                listing.tried.set()

    def _beat(self, listing: _Listing) -> float:
        """Returns the seconds until the next one."""
        try:
            self._announce(listing)
        except ModelExpressError as error:
            if not self._is_failing and not listing.is_ending:
                log.warning("others cannot find this worker for now, and it keeps trying: %s", error)
            self._is_failing = True
            # After an outage, a large fleet must not come back all at once.
            return max(min(self._interval, _RETRY_SECONDS), self._asked_delay * random.random())
        self._is_failing = False
        return max(self._interval, self._asked_delay)

    def _announce(self, listing: _Listing) -> None:
        registry, (record, member) = self._registry, listing.records()
        patience = HEARTBEAT_PATIENCE if listing.tried.is_set() else registry.timeout
        member.heartbeat = listing.presence_call is not None and not _has_broken(listing.presence_call)
        # First, so that whoever finds the record can also be assigned to us.
        answer = registry.call_swarm("Sync", member, patience)
        self._asked_delay = min(answer.heartbeat_delay, _LONGEST_DELAY) if answer else 0
        if member.heartbeat and (
            answer.listed if answer else registry.call("UpdateStatus", _status(member), patience).success
        ):
            return
        self._publish(listing, record, member, patience)

    def _publish(
        self, listing: _Listing, record: pb.PublishMetadataRequest, member: SyncRequest, patience: float
    ) -> None:
        """The open call comes before the record, so that a worker that is killed just after this is unlisted too."""
        name = RecordName(mx_source_id=member.mx_source_id, rank=member.rank, worker_id=member.worker_id)
        call_id, since = secrets.token_hex(4), f"{listing.since:.3f}"
        record.worker.topology.update(
            {labels.CALL_ID: call_id, labels.SINCE: since, labels.VERSION: VERSION}
            | {labels.ENDPOINT: record.worker.worker_grpc_endpoint}
        )
        presence_call = self._registry.attend(AttendRequest(record=name, call_id=call_id))
        try:
            response = self._registry.call("PublishMetadata", record, patience)
            if not response.success:
                raise RegistryError(f"the registry refused the record: {response.message}")
        except RegistryError:
            presence_call.cancel()
            raise
        older, listing.presence_call, listing.member = listing.presence_call, presence_call, member
        if older:
            older.cancel()
        earliest = time.monotonic() + _LEAST_SECONDS_BETWEEN
        presence_call.add_done_callback(lambda call: self._hasten(listing, earliest) if _has_broken(call) else None)

    def _say_goodbye(self, listing: _Listing) -> None:
        if (member := listing.member) and listing.presence_call:
            member.state = member.GONE
            try:
                self._registry.call("UpdateStatus", _status(member), _FAREWELL_SECONDS)
                self._registry.call_swarm("Sync", member, _FAREWELL_SECONDS)
            except RegistryError as error:
                log.debug("the record is left to expire: %s", error)
            listing.presence_call.cancel()


def _has_broken(presence_call: Any) -> bool:
    """A registry that does not know the call goes by heartbeats alone."""
    return bool(
        presence_call.done() and not presence_call.cancelled() and presence_call.code() != grpc.StatusCode.UNIMPLEMENTED
    )


def _status(member: SyncRequest) -> pb.UpdateStatusRequest:
    return pb.UpdateStatusRequest(
        mx_source_id=member.mx_source_id,
        worker_id=member.worker_id,
        worker_rank=member.rank,
        status=pb.SOURCE_STATUS_STALE if member.state == member.GONE else pb.SOURCE_STATUS_READY,
    )
