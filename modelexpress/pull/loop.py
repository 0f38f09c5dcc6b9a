"""The pull loop: fills weights from a swarm, and serves each piece to that swarm once it is verified."""

import contextlib
import functools
import logging
import math
import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

from modelexpress.errors import BusyError, LoadError, ModelExpressError, RegistryError, SourceError, UnprovenError
from modelexpress.pull.peer_client import PeerClient
from modelexpress.pull.progress import PullProgress, Receipts
from modelexpress.pull.upstream import Upstream
from modelexpress.registry.client.trust import Trust
from modelexpress.serve import metrics
from modelexpress.serve.share import Shard, Share
from modelexpress.serve.worker import Worker
from modelexpress.swarm.members import MOST_UPSTREAMS
from modelexpress.swarm.timing import back_off, sync_delay
from modelexpress.text import plain
from modelexpress.threads import DaemonExecutor
from modelexpress.transport.choice import Dialer
from modelexpress.wire import swarm_pb2

log = logging.getLogger(__name__)

# With no whole copy left, the relays may still hold every piece between them.
_RELAYS_ONLY_SECONDS = 1
_FAREWELL_SECONDS = 0.2
# A dead reader holds its slots at its upstreams for this long. A live one calls twice a second.
_KEEP_PULLING_SECONDS = 2.5
_WATCH_SECONDS = 0.05
# How long a silent upstream may hold the last pieces. It is above TCP's shortest time to send a lost packet again.
_LAST_PIECES_SECONDS = 0.4
# A holder's disk may be far slower than RDMA. After this trial, a pull that would go on for that long is slow.
_TRIAL_SECONDS, _SLOW_SECONDS = 3, 30


class Pull:
    """One try at one manifest. When `run` returns or raises, nothing more can land in the weights."""

    def __init__(
        self,
        shard: Shard,
        known: Sequence[PeerClient],
        receipts: Receipts,
        failures: dict[str, str],
        worker: Worker,
        trust: Trust | None = None,
        *,
        alone: bool = False,
    ) -> None:
        """`known` are sources that the caller has found: whole copies, which serve when the registry assigns none,
        and sources of some parts, which it never assigns. `receipts` and `failures` are added to, so that a later
        pull can go on from them. `trust` and its settings replace the worker's. A pull that is `alone` has pieces
        that nobody else wants, so it neither relays nor joins a swarm."""
        self._shard, self._failures, self._is_alone = shard, failures, alone
        self._known = [client for client in known if not client.overlap]
        self._part_sources = [client for client in known if client.overlap]
        random.Random().shuffle(self._part_sources)
        self._worker, self._registry, self._trust = worker, worker.registry, trust or worker.trust
        self._settings = self._trust.settings
        self._progress = PullProgress(shard.weights, shard.manifest, receipts)
        self._dialer = Dialer(shard.weights, worker.transports)
        self._lock = threading.RLock()  # A signal handler may interrupt us while its thread holds this.
        self._upstreams: dict[str, Upstream] = {}
        self._unreported: list[str] = []
        self._resting: set[str] = set()  # Not to be assigned in the next call.
        self._overtaken: set[str] = set()
        self._has_relays = self._is_slow = False
        self._started, self._bytes_at_first = time.monotonic(), self._progress.nbytes
        self._queued_at = -math.inf  # When a source last turned us away because it was full.
        self._endpoint = ""
        self._whole_copies, self._back_off, self._next_sync_at = 0, 0.0, -math.inf
        self._wake = threading.Event()
        self._error: BaseException | None = None

    def run(self) -> tuple[bool, Share | None]:
        """Whether every piece is in place, and if so the share that has been relaying them."""
        self._worker.require_open()
        self._shard.weights.prepare_to_fill()
        relay = DaemonExecutor().submit(self._open_relay)
        steering = DaemonExecutor().submit(self._steer, relay)
        try:
            with self._worker.interrupting_on_close(lambda: self._interrupt(relay)):
                self._watch()
            if self._error and not self._progress.complete:
                raise self._error
        except BaseException:
            self._close(relay, steering, keep=False)
            raise
        return self._close(relay, steering, keep=True)

    @property
    def transfer_seconds(self) -> float:
        return self._progress.seconds

    @property
    def upstreams(self) -> list[str]:
        with self._lock:
            return list(self._upstreams)

    def bytes_done_and_total(self) -> tuple[int, int]:
        return self._progress.nbytes, self._shard.weights.pieces.nbytes

    def _watch(self) -> None:
        """Drops upstreams that hold the pull up, until it ends."""
        started, stall = time.monotonic(), self._settings.stall_timeout
        limit = self._settings.transfer_timeout or math.inf
        while not self._progress.ended.wait(min(_WATCH_SECONDS, limit)):
            if time.monotonic() - started > limit:
                raise LoadError(f"the pull took more than MX_TRANSFER_TIMEOUT={limit:g} s", kind="timeout")
            undisturbed = self._dialer.delays.seconds_since_last()
            with self._lock:
                trickling = self._progress.trickling(stall) if undisturbed > stall else []
                for name in (self._upstreams.keys() & trickling) - self._failures.keys():
                    self._upstreams[name].stop()
                    self._fail(name, f"it sent no whole piece for {stall:g} s")
                late = (
                    self._progress.holding_up_the_end(_LAST_PIECES_SECONDS)
                    if undisturbed > _LAST_PIECES_SECONDS
                    else []
                )
                # Each is passed over only once, or two slow upstreams could take a piece from each other for ever.
                for name in (self._upstreams.keys() & late) - self._overtaken:
                    self._upstreams[name].stop()
                    self._overtaken.add(name)
                    self._resting.add(name)

    def _interrupt(self, relay: Future[Share | None]) -> None:
        """From any thread. Afterwards no byte lands and none is served."""
        self._error = LoadError("this worker has been closed")
        self._fence()
        if share := relay.result():
            share.withdraw()

    def _fence(self) -> None:
        with self._lock:
            self._progress.ended.set()
            for upstream in self._upstreams.values():
                upstream.stop()
        self._wake.set()
        # An upstream that is still connecting is not waited for: it will be given no piece.
        self._progress.wait_until_fenced()

    def _close(self, relay: Future[Share | None], steering: Future[None], keep: bool) -> tuple[bool, Share | None]:
        self._fence()
        self._dialer.close()
        self._shard.weights.free_scratch()
        share, complete = relay.result(), keep and self._progress.complete
        if share and not complete:
            share.withdraw()
        if self._progress.complete and not self._is_alone:
            # The registry is told that we hold a whole copy, and would go on sending readers after we stop serving.
            leave = functools.partial(steering.add_done_callback, self._leave_swarm)
            share.when_withdrawn(leave) if share else leave()
        # Our last word to the registry should come before the share's first heartbeat.
        if wait([steering], _FAREWELL_SECONDS).done and not complete:
            steering.result()
        return complete, share if complete else None

    def _leave_swarm(self, steering: Future[None]) -> None:
        request = self._shard.membership(self._settings)
        request.state = request.GONE
        with contextlib.suppress(RegistryError):
            self._registry.call_swarm("Sync", request, _FAREWELL_SECONDS)

    def _open_relay(self) -> Share | None:
        """Beside the first reads, since registering memory takes a while."""
        share = None
        if self._is_alone:
            return None
        try:
            share = Share(self._shard, self._worker)
            endpoint, leases = share.relay()
        except ModelExpressError as error:
            log.debug("pulling without relaying: %s", error)
            return share
        self._progress.announce_to(leases.set_have)
        self._endpoint = endpoint
        self._wake.set()
        return share

    def _steer(self, relay: Future[Share | None]) -> None:
        """Keeps the set of upstreams full, and returns if the pull cannot finish."""
        started = fed_at = time.monotonic()
        try:
            while not self._progress.ended.is_set():
                patience = self._top_up(is_stalled=time.monotonic() - fed_at > self._settings.stall_timeout)
                now = time.monotonic()
                if not self._progress.is_starved():
                    fed_at = now
                elif min(now - fed_at, now - self._queued_at, self._dialer.delays.seconds_since_last()) >= patience:
                    return
                self._wake.wait(sync_delay(now - started))
                self._wake.clear()
        finally:
            self._progress.ended.set()
            wait([relay])
            state = swarm_pb2.SyncRequest.COMPLETE if self._progress.complete else swarm_pb2.SyncRequest.GONE
            with contextlib.suppress(RegistryError):
                self._sync(state)

    def _top_up(self, *, is_stalled: bool) -> float:
        """Returns how long the pull may go without a piece to ask for."""
        with self._lock:
            if (
                len(copies := self._connected(parts=False)) >= MOST_UPSTREAMS
                and (weakest := self._progress.weakest()) in copies
            ):
                self._upstreams[weakest].stop()
                self._resting.add(weakest)
        answer = self._ask_for_upstreams()
        clients = [PeerClient(upstream.worker_id, upstream.endpoint, self._trust) for upstream in answer.upstreams]
        known = {client.worker_id for client in self._known}
        self._has_relays |= any(client.worker_id not in known for client in clients)
        # The registry may be down, may have restarted, or may have no swarm service.
        # Or every copy's slots are taken, and the relays that we were given have nothing for us.
        if is_stalled or (not answer.complete and (not self._upstreams or self._progress.is_starved())):
            clients += self._known
        needed = self._needed_part_sources()
        self._connect(clients + needed)
        is_covered = any(source.worker_id not in self._failures for source in needed)
        if answer.complete or is_covered or not known <= self._failures.keys():
            return 2 * self._settings.stall_timeout
        return _RELAYS_ONLY_SECONDS if self._has_relays else 0

    def _ask_for_upstreams(self) -> swarm_pb2.SyncResponse:
        """Thousands of pulls would swamp the registry, so each leaves a busy one alone for a while."""
        if (asked_at := time.monotonic()) < self._next_sync_at:
            return swarm_pb2.SyncResponse(complete=self._whole_copies)
        try:
            answer = self._sync(swarm_pb2.SyncRequest.PULLING)
        except RegistryError:
            answer = swarm_pb2.SyncResponse()
        self._whole_copies, self._back_off = answer.complete, back_off(time.monotonic() - asked_at)
        self._next_sync_at = time.monotonic() + self._back_off
        return answer

    def _needed_part_sources(self) -> list[PeerClient]:
        unspent = (source for source in self._part_sources if source.worker_id not in self._progress.spent)
        return [source for source in unspent if source.overlap and self._progress.lacks(source.overlap)]

    def _connected(self, *, parts: bool) -> list[str]:
        return [name for name, upstream in self._upstreams.items() if bool(upstream.overlap) == parts]

    def _connect(self, clients: Sequence[PeerClient]) -> None:
        started = {}
        with self._lock:
            for client in clients:
                name = client.worker_id
                is_new = name not in self._upstreams and name not in self._failures
                has_room = len(self._connected(parts=bool(client.overlap))) < MOST_UPSTREAMS
                if is_new and has_room and not self._progress.ended.is_set():
                    started[name] = self._upstreams[name] = Upstream(client, self._progress, self._dialer)
        for name, upstream in started.items():
            upstream.done.add_done_callback(functools.partial(self._upstream_ended, name))

    def _sync(self, state: swarm_pb2.SyncRequest.State.ValueType) -> swarm_pb2.SyncResponse:
        if self._is_alone:
            return swarm_pb2.SyncResponse()
        request = self._shard.membership(self._settings)
        request.endpoint, request.state = self._endpoint, state
        if state == request.PULLING:
            request.keep_seconds = _KEEP_PULLING_SECONDS + 3 * self._back_off
            request.is_slow = self._is_slow = self._is_slow or self._would_take_long()
        with self._lock:
            request.upstreams.extend(self._connected(parts=False) if state == request.PULLING else ())
            request.avoid.extend({*self._failures, *self._resting})
            # A source whose experts can move may be in our swarm, but we read it only by its parts.
            request.avoid.extend(s.worker_id for s in self._part_sources if s.overlap and s.overlap.can_move)
            request.failed.extend(self._unreported)
            self._resting &= self._upstreams.keys()
        answer: swarm_pb2.SyncResponse = self._registry.call_swarm("Sync", request) or swarm_pb2.SyncResponse()
        with self._lock:
            del self._unreported[: len(request.failed)]
        return answer

    def _would_take_long(self) -> bool:
        if (seconds := time.monotonic() - self._started) < _TRIAL_SECONDS:
            return False
        done, total = self.bytes_done_and_total()
        return (total - done) * seconds > _SLOW_SECONDS * (done - self._bytes_at_first)

    def _fail(self, name: str, why: str) -> None:
        log.debug("source %s: %s", plain(name), plain(why))
        metrics.FAILOVERS.inc()
        self._failures.setdefault(name, why)
        self._unreported.append(name)

    def _upstream_ended(self, name: str, job: Future[None]) -> None:
        error = job.exception()
        with self._lock:
            is_spent = self._upstreams.pop(name).overlap is not None and not error
            if self._progress.ended.is_set():
                return
            if isinstance(error, BusyError):
                self._queued_at = time.monotonic()
            if isinstance(error, BusyError | UnprovenError):
                self._resting.add(name)
                return
            if isinstance(error, SourceError):
                self._fail(name, str(error))
        if is_spent:  # The source of the next part needs no word from the registry.
            needed = self._needed_part_sources()
            self._connect([source for source in needed if source.worker_id not in self._resting])
            if needed:
                return
        if error and not isinstance(error, SourceError):
            self._error = error
            self._progress.ended.set()
        self._wake.set()
