"""Drives the real planner and the real membership through fleets that no test host could hold.

Time moves in fixed steps. Each node has an uplink and a downlink, which its busy connections share about
max-min fairly. A request starts at the step after it is made, news of a piece arrives after a delay, and a new
connection takes a while to open.
"""

import heapq
import random
from collections import deque

import numpy as np

from modelexpress.pieces.cutting import Pieces
from modelexpress.swarm.members import MOST_UPSTREAMS, Member, SwarmMembers
from modelexpress.swarm.planner import Planner
from modelexpress.swarm.timing import progress_delay, sync_delay

STEP = 0.0002
CONNECT_SECONDS = 0.005
ARRIVAL_SECONDS = 0.002


class Fleet:
    def __init__(self, receivers, nbytes=70e9, speed=50e9, delay=0.001, slow_every=0, call_seconds=0, seed=0):
        pieces = Pieces(np.zeros(1, np.int64), np.array([nbytes], np.int64))
        self.delay, self.call_seconds, self.now, self.registry_free_at = delay, call_seconds, 0.0, 0.0
        chance = random.Random(seed)
        nodes = range(1, receivers + 1)
        self.slow = set(chance.sample(nodes, receivers // slow_every)) if slow_every else set()
        # In pieces a step.
        self.capacity = np.full(receivers + 1, speed * STEP / nbytes * len(pieces))
        self.capacity[list(self.slow)] /= 4

        self.membership = SwarmMembers(seed)
        self.membership.update(Member("0", "0", complete=True))
        self.planners = [Planner(len(pieces), seed=chance.random()) for _ in range(receivers + 1)]
        self.announced = [(1 << len(pieces)) - 1] + [0] * receivers
        self.announcing = [False] * (receivers + 1)
        self.upstreams = [{} for _ in range(receivers + 1)]  # Name to connection, or to None while it opens.
        self.readers = [[] for _ in range(receivers + 1)]
        self.finished = {}

        slots = (receivers + 1) * MOST_UPSTREAMS
        self.free = list(range(slots))
        self.ends = [None] * slots
        self.source, self.target = np.zeros(slots, np.int64), np.zeros(slots, np.int64)
        self.busy, self.moved = np.zeros(slots, bool), np.zeros(slots)
        self.queues = [deque() for _ in range(slots)]
        self.events, self.order = [], 0
        for node in nodes:
            self.later(chance.random() * ARRIVAL_SECONDS, self.call, node)

    def later(self, seconds, action, *args):
        self.order += 1
        heapq.heappush(self.events, (self.now + seconds, self.order, action, args))

    def run(self, limit=60):
        """When the last healthy receiver finished."""
        waiting = set(range(1, len(self.planners))) - self.slow
        while not waiting <= self.finished.keys():
            if self.now > limit:
                raise TimeoutError("the simulated fleet is stuck")
            while self.events and self.events[0][0] <= self.now:
                _, _, action, args = heapq.heappop(self.events)
                action(*args)
            self.now += STEP
            self.move()
        return max(self.finished[node] for node in waiting)

    def call(self, node):
        """The registry serves one call at a time."""
        self.registry_free_at = max(self.registry_free_at, self.now) + self.call_seconds
        self.later(self.registry_free_at - self.now, self.sync, node)

    def sync(self, node):
        planner, upstreams = self.planners[node], self.upstreams[node]
        if planner.complete:
            return
        weakest = planner.weakest() if len(upstreams) == MOST_UPSTREAMS else None
        if weakest:
            self.disconnect(node, weakest)
        self.membership.update(Member(str(node), str(node), upstreams=frozenset(upstreams)))
        for member in self.membership.assign(str(node), {weakest}, self.now):
            upstreams[member.worker_id] = None
            self.later(CONNECT_SECONDS, self.connect, node, member.worker_id)
        self.later(sync_delay(self.now), self.call, node)

    def connect(self, node, name):
        if name in self.upstreams[node]:
            link = self.upstreams[node][name] = self.free.pop()
            self.source[link], self.target[link], self.moved[link] = int(name), node, 0
            self.ends[link] = node, name, self.planners[node]
            self.readers[int(name)].append(link)
            self.planners[node].add(name, lanes=2)
            self.later(self.delay, self.hear, int(name), 0)

    def disconnect(self, node, name):
        link = self.upstreams[node].pop(name)
        if link is not None:
            self.planners[node].remove(name)
            self.readers[int(name)].remove(link)
            self.later(self.delay, self.hear, int(name), 0)
            self.queues[link].clear()
            self.busy[link] = False
            self.free.append(link)
            self.request_all(node)

    def request_all(self, node):
        for link in self.upstreams[node].values():
            if link is not None:
                self.request(link)

    def request(self, link):
        _, name, planner = self.ends[link]
        queue = self.queues[link]
        while pieces := planner.take(name, self.now):
            queue.extend(pieces)
        self.busy[link] = bool(queue)

    def announce(self, node):
        self.announcing[node] = False
        self.later(self.delay, self.hear, node, self.planners[node].have)

    def hear(self, node, have):
        self.announced[node] |= have
        for reader_index, link in enumerate(self.readers[node]):
            _, name, planner = self.ends[link]
            planner.update(name, self.announced[node], reader_index, len(self.readers[node]))
            if not self.queues[link]:
                self.request(link)

    def move(self):
        links = np.flatnonzero(self.busy)
        self.moved[links] += self.shares(self.source[links], self.target[links])
        for link in links[self.moved[links] >= 1].tolist():
            if not self.queues[link]:
                continue
            (node, name, planner), queue = self.ends[link], self.queues[link]
            moved = self.moved[link]
            while moved >= 1 and queue:
                moved -= 1
                planner.verified(name, [queue.popleft()], self.now)
            self.moved[link] = moved if queue else 0
            self.request(link)
            if not self.announcing[node]:
                self.announcing[node] = True
                self.later(progress_delay(self.now) / 2, self.announce, node)
            if planner.complete:
                self.finished[node] = self.now
                self.membership.update(Member(str(node), str(node), complete=True))
                for upstream in list(self.upstreams[node]):
                    self.disconnect(node, upstream)

    def shares(self, source, target):
        """A few rounds of progressive filling. It never exceeds a capacity, and may leave a little unused."""
        nodes, rate, rising = len(self.capacity), np.zeros(len(source)), np.ones(len(source))
        for _ in range(4):
            up, down = (self.capacity - np.bincount(end, rate, nodes) for end in (source, target))
            rising *= (up[source] > 1e-9) & (down[target] > 1e-9)
            up, down = (
                room / np.maximum(np.bincount(end, rising, nodes), 1) for room, end in [(up, source), (down, target)]
            )
            rate += np.minimum(up[source], down[target]) * rising
        return rate
