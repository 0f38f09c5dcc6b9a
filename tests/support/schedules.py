"""Runs a fleet's start through a seeded schedule of faults, on a clock of its own.

The registry's services and store, the claim, the waiter, the leases and the planner are the real ones. The network,
the threads around those parts and the digest check are modelled here.
"""

import contextlib
import heapq
import itertools
import random

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import BusyError, OutageError, SourceError
from modelexpress.registry.server.records import P2pService
from modelexpress.registry.server.swarms import SwarmService
from modelexpress.registry.stores.memory_store import MemoryStore
from modelexpress.serve.leases import Leases
from modelexpress.settings import Settings
from modelexpress.swarm.claim import RENEW_SECONDS
from modelexpress.swarm.planner import Planner
from modelexpress.swarm.recovery import Recovery
from modelexpress.swarm.timing import claim_delay, registry_patience, search_delay
from modelexpress.swarm.waiter import Next, Waiter
from modelexpress.wire.swarm_pb2 import ClaimRequest, SyncRequest

PIECES = 24
RIGHT = list(range(1, PIECES + 1))
IDENTITY = pb.SourceIdentity(model_name="m", revision="1")
DEFAULTS = {name: field.default for name, field in Settings.model_fields.items()}
# After these a second storage read is a fault of ours. Each of the others may cost one more.
HICCUPS = ["kill the registry", "freeze the registry", "cut the owner off"]
LOSSES = ["kill", "freeze", "hang", "drain", "corrupt"]
LONGEST_HICCUP = 25


class Registry:
    def __init__(self, fleet):
        self.fleet, self.down_until = fleet, 0
        self.start()

    def start(self):
        clock = self.fleet.clock
        store, self.recovery = MemoryStore(clock=clock), Recovery(clock)
        self.records = P2pService(store, DEFAULTS["heartbeat_timeout_secs"], self.recovery)
        self.swarms = SwarmService(store, self.recovery)

    def run(self):
        while True:
            if self.fleet.now >= self.down_until:
                self.recovery.is_under_way()
            yield 1

    def call(self, worker, method, request):
        if self.fleet.now < max(self.down_until, worker.cut_off_until):
            raise OutageError
        try:
            getattr(self.records if hasattr(self.records, method) else self.swarms, method)(request, None).send(None)
        except StopIteration as done:
            return done.value
        raise AssertionError(f"{method} waited for something")


class Worker:
    def __init__(self, fleet, name):
        self.fleet, self.name, self.memory, self.planner = fleet, name, [0] * PIECES, Planner(PIECES, seed=name)
        self.leases = Leases(0, 0, 2 * DEFAULTS["stall_timeout"], fleet.clock)
        self.have, self.failed, self.state = 0, set(), "starting"
        self.frozen_until = self.cut_off_until = self.beat_due = self.storage_ends = 0
        self.is_dead = self.is_hung = self.is_at_work = self.is_draining = False
        self.claim = ClaimRequest(mx_source_id="id", owner=name, is_large=True)

    def call(self, method, request):
        return self.fleet.registry.call(self, method, request)

    def answers(self):
        return not self.is_dead and self.fleet.now >= self.frozen_until

    def sync(self, state, **fields):
        request = SyncRequest(worker_id=self.name, endpoint=self.name, state=state, **fields)
        request.keep_seconds = 2.5 if state == "PULLING" else 15
        return self.call("Sync", request)

    def publish(self, status="SOURCE_STATUS_READY"):
        self.sync("COMPLETE" if status == "SOURCE_STATUS_READY" else "GONE")
        record = pb.PublishMetadataRequest(identity=IDENTITY, worker={"status": status}, worker_id=self.name)
        self.call("PublishMetadata", record)

    def run(self):
        fleet = self.fleet
        self.state, started = "waiting", fleet.now
        waiter = Waiter(
            self.claim,
            lambda request: self.call("Claim", request),
            lambda holder: fleet.workers[holder].answers() and fleet.workers[holder].is_at_work,
            fleet.clock,
            registry_patience(is_large=True, has_answered=False),
            fleet.wait_limit,
            heard_at=fleet.now,
        )
        step = Next.SEARCH
        while not self.planner.complete:
            if sources := self.find():
                if step == Next.OURS:
                    self.release()
                step = Next.SEARCH
                yield from self.pull(sources)
                waiter.heard_at = fleet.now
            elif step in (Next.OURS, Next.ALONE, Next.OVERDUE):
                yield from self.read_storage(has_claim=step == Next.OURS)
                break
            else:
                search_at = fleet.now + search_delay(fleet.now - started)
                while (step := waiter.step()) == Next.WAIT and fleet.now < search_at:
                    yield max(claim_delay(fleet.now - started), 0.25)
                yield 0.25 if step == Next.SEARCH else 0.01
        self.state, self.have = "serving", (1 << PIECES) - 1
        if self.memory != RIGHT:
            raise AssertionError(f"{self.name} finished with a wrong piece")
        with contextlib.suppress(OutageError):
            self.publish()
        if step == Next.OURS:
            self.release()
        yield from self.serve()

    def find(self):
        with contextlib.suppress(OutageError):
            listed = self.call("ListSources", pb.ListSourcesRequest(status_filter="SOURCE_STATUS_READY")).instances
            names = [ref.worker_id for ref in listed if ref.worker_id not in self.failed]
            self.failed |= {name for name in names if not self.fleet.workers[name].answers()}
            return [name for name in names if name not in self.failed]
        return []

    def read_storage(self, has_claim):
        fleet = self.fleet
        fleet.storage_reads += 1
        self.state, self.have, self.claim.waiting_for = "storage", 0, self.name
        self.storage_ends = fleet.now + fleet.storage_seconds
        worked_at = fleet.now
        while fleet.now < self.storage_ends or self.is_hung:
            worked_at = worked_at if self.is_hung else fleet.now
            self.is_at_work = has_claim and fleet.now - worked_at < DEFAULTS["storage_stall_timeout"]
            if self.is_at_work:
                with contextlib.suppress(OutageError):
                    self.call("Claim", self.claim)
            yield RENEW_SECONDS
        self.memory, self.is_at_work = list(RIGHT), False
        for other in fleet.workers.values():  # A storage load is shared under a new worker id.
            other.failed.discard(self.name)

    def release(self):
        with contextlib.suppress(OutageError):
            self.call("Claim", ClaimRequest(mx_source_id="id", owner=self.name, action="RELEASE"))

    def pull(self, known):
        fleet, links, flying, fed_at = self.fleet, {}, {}, self.fleet.now
        self.state = "pulling"
        while not self.planner.complete and fleet.now - fed_at < 2 * DEFAULTS["stall_timeout"]:
            offered = known
            with contextlib.suppress(OutageError):
                answer = self.sync("PULLING", upstreams=links, avoid=sorted(self.failed))
                offered = [upstream.worker_id for upstream in answer.upstreams] + ([] if answer.complete else known)
            for name in offered:
                if name not in links and name not in self.failed and (lease := self.connect(name)):
                    links[name] = lease
                    self.planner.add(name, lanes=1)
            for name in links:
                self.planner.update(name, fleet.workers[name].have)
                flying[name] = self.planner.take(name, fleet.now)
            asked = [piece for pieces in flying.values() for piece in pieces]
            if len(set(asked)) < len(asked) or any(self.have >> piece & 1 for piece in asked):
                raise AssertionError(f"{self.name} reads into a piece that is verified or in flight")
            yield 0.5
            for name in list(links):
                if not self.land(fleet.workers[name], pieces := flying.pop(name)):
                    self.failed.add(name)
                    self.planner.remove(name)
                    links.pop(name).close()
                elif pieces:
                    fed_at = fleet.now
        for name, lease in links.items():
            self.planner.remove(name)
            lease.close()
        self.state = "waiting"

    def connect(self, name):
        source, lease = self.fleet.workers[name], contextlib.ExitStack()
        try:
            if not source.answers():
                raise SourceError
            lease.enter_context(source.leases.hold(cut_off=lambda: None))
        except BusyError:
            return None
        except SourceError:
            self.failed.add(name)
            return None
        return lease

    def land(self, source, pieces):
        """Returns False if the source has failed us."""
        if not source.answers() or source.state == "storage":
            return False
        source.leases.note_reading()
        if any(not source.have >> piece & 1 for piece in pieces):
            raise AssertionError(f"{self.name} asked {source.name} for a piece that it lacks")
        for piece in pieces:
            self.memory[piece] = source.memory[piece]
        good = [piece for piece in pieces if self.memory[piece] == RIGHT[piece]]
        self.planner.verified(source.name, good, self.fleet.now)
        self.have = self.planner.have
        return good == pieces

    def serve(self):
        while not self.is_draining:
            if self.fleet.now >= self.beat_due:
                with contextlib.suppress(OutageError):
                    self.publish()
                    self.beat_due = self.fleet.now + DEFAULTS["heartbeat_interval_secs"]
            yield 1
        self.leases.stop_admitting()
        with contextlib.suppress(OutageError):
            self.publish("SOURCE_STATUS_STALE")
        deadline = self.fleet.now + DEFAULTS["drain_timeout"]
        while self.leases.is_being_read and self.fleet.now < deadline:
            yield 0.5
        self.is_dead = True


class Fleet:
    def __init__(self, seed, workers=None, faults=None, storage_seconds=None, wait_limit=float("inf")):
        self.random = chance = random.Random(seed)
        self.now, self.storage_reads, self.losses, self.struck = 0.0, 0, 0, []
        self.storage_seconds, self.wait_limit = storage_seconds or chance.uniform(5, 60), wait_limit
        self._events, self._order = [], itertools.count()
        self.registry = Registry(self)
        self.workers = {str(n): Worker(self, str(n)) for n in range(workers or chance.randint(2, 7))}
        self._later(0, self.registry.run())
        for worker in self.workers.values():
            # Half start together, and the rest at any time up to well after the first load.
            arrival = chance.uniform(0, chance.choice([1, 2 * self.storage_seconds]))
            self._later(arrival, worker.run(), worker)
        kinds = HICCUPS + chance.choice([[], LOSSES])
        self._later(0, self._strike(chance.choices(kinds, k=chance.randint(1, 5)) if faults is None else faults))

    def clock(self):
        return self.now

    def _later(self, seconds, steps, worker=None):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), steps, worker))

    def run(self):
        """Raises AssertionError on a wrong piece or a hang."""
        limit = 8 * (self.storage_seconds + 60)
        while not all(w.state == "serving" or w.is_dead or w.is_hung for w in self.workers.values()):
            self.now, _, steps, worker = heapq.heappop(self._events)
            if self.now > limit:
                raise AssertionError(f"the fleet hangs after {self.struck}")
            if worker and self.now < worker.frozen_until:
                self._later(worker.frozen_until - self.now, steps, worker)
            elif not (worker and worker.is_dead) and (pause := next(steps, None)) is not None:
                self._later(pause, steps, worker)
        return self

    def _strike(self, faults):
        for fault in faults:
            yield self.random.uniform(0, self.storage_seconds / 2)
            seconds = self.random.uniform(0, LONGEST_HICCUP)
            live = [w for w in self.workers.values() if w.state != "starting" and not w.is_dead]
            owners = [w for w in live if w.state == "storage"]
            victim = self.random.choice(owners + [w for w in live if w.state == "serving"] + live or [None])
            self.struck.append((round(self.now, 1), fault, round(seconds, 1), victim and victim.name))
            self.losses += fault in LOSSES
            if "registry" in fault:
                self.registry.down_until = self.now + seconds
                yield seconds
                if fault == "kill the registry":
                    self.registry.start()
                    self.registry.recovery.begin()
                    for worker in live:
                        worker.beat_due = 0  # Its open call has broken.
                yield 3  # Two outages in a row would be one that is longer than a load's patience.
            elif fault == "cut the owner off":
                for owner in owners:
                    owner.cut_off_until = min(self.now + seconds, owner.storage_ends - 1)
                yield seconds + 1
            elif victim:
                victim.is_dead |= fault == "kill"
                victim.is_hung |= fault == "hang" and victim.state == "storage"
                victim.is_draining |= fault == "drain"
                victim.frozen_until = self.now + seconds if fault == "freeze" else victim.frozen_until
                if fault == "corrupt" and victim.state == "serving":
                    victim.memory[self.random.randrange(PIECES)] = -1


def check(seed):
    """Returns how many faults struck. Raises AssertionError if the fleet did badly."""
    fleet = Fleet(seed).run()
    if fleet.storage_reads > 1 + fleet.losses:
        raise AssertionError(f"seed {seed}: {fleet.storage_reads} storage reads after {fleet.struck}")
    return len(fleet.struck)
