"""A worker's NIXL agents: one that serves all its shares, and one for each pull, which a fence may destroy."""

import contextlib
import threading
import weakref

from modelexpress.errors import TransportError
from modelexpress.pieces.regions import Device
from modelexpress.pieces.store import PieceStore
from modelexpress.settings import Settings
from modelexpress.transport.nixl.agent import Agent
from modelexpress.transport.nixl.reach import has_rdma


class Agents:
    def __init__(self, settings: Settings, device: Device) -> None:
        """The first agents start now, before any thread of ours runs. UCX patches the C library's memory calls when it
        starts, which can crash a thread that is inside one."""
        self.settings, self._device = settings, device
        # A trainer sets this, since it withdraws all its shares at every step and an agent is slow to start.
        self.keeps_idle_agent = False
        self._lock = threading.RLock()
        self._serving: dict[Device, Agent] = {}
        self._unused: Agent | None = None
        self._kept: dict[PieceStore, Agent | None] = {}  # Each with the agent of its last pull.
        self._lenders: weakref.WeakKeyDictionary[PieceStore, PieceStore] = weakref.WeakKeyDictionary()
        self._outer: weakref.WeakKeyDictionary[PieceStore, PieceStore] = weakref.WeakKeyDictionary()
        if self.are_of_use_for(device):
            with contextlib.suppress(TransportError):
                self._unused = Agent(settings, device, serving=False)
                self._serving[device] = Agent(settings, device, serving=True)

    def are_of_use_for(self, device: Device) -> bool:
        """An agent can take many seconds to start on a GPU host, and without RDMA it would not carry GPU memory."""
        if self.settings.transport != "auto":
            return self.settings.transport == "nixl"
        return has_rdma(self.settings) or (device.is_host and self._device.is_host)

    def _device_for(self, store: PieceStore) -> Device:
        return self._device if store.device.is_host else store.device

    def keep(self, store: PieceStore) -> None:
        """Until `release`, the store stays registered between its shares and between its pulls."""
        with self._lock:
            self._kept.setdefault(store, None)

    def lend(self, kept: PieceStore, borrower: PieceStore) -> None:
        """A short-lived store is pulled with the kept one's agent, since an agent is slow to start."""
        self._lenders[borrower] = kept

    def place(self, store: PieceStore, *, inside: PieceStore) -> None:
        """The store lies in a kept one's memory, and uses that one's registration."""
        self._lenders[store] = self._outer[store] = inside

    def is_kept(self, store: PieceStore) -> bool:
        return self._lenders.get(store, store) in self._kept

    def release(self, store: PieceStore) -> None:
        with self._lock:
            if agent := self._kept.pop(store, None):
                agent.deregister(store)
                if not self._unused and self._device_for(store) is self._device:
                    self._unused = agent  # The store's successor need not wait for a new one.
                else:
                    agent.close()
            self.stop_serving(store)

    def take_back(self, store: PieceStore, agent: Agent) -> bool:
        """Whether we keep this agent, which must have no read under way, for the store's next pull."""
        with self._lock:
            owner = self._lenders.get(store, store)
            if is_kept := owner in self._kept and not self._kept[owner]:
                if owner is not store:
                    agent.deregister(store)
                self._kept[owner] = agent
            return is_kept

    def serve(self, store: PieceStore) -> bytes:
        """Registers the store, and returns what a reader needs to reach it."""
        with self._lock:
            store = self._outer.get(store, store)
            if (device := self._device_for(store)) not in self._serving:
                self._serving[device] = Agent(self.settings, device, serving=True)
            if store not in self._serving[device].stores:
                self._serving[device].register(store)
            return self._serving[device].describe(store)

    def stop_serving(self, store: PieceStore) -> None:
        """The agent ends with its last store, since UCX may otherwise keep memory pinned that an engine wants back."""
        with self._lock:
            if store not in self._kept and (agent := self._serving.get(device := self._device_for(store))):
                agent.deregister(store)
                if not agent.stores and not self.keeps_idle_agent:
                    self._serving.pop(device).close()

    def for_pull(self, store: PieceStore) -> Agent:
        """Returns an agent with the store registered. The caller closes it, unless `take_back` keeps it."""
        with self._lock:
            store = self._outer.get(store, store)
            owner, device = self._lenders.get(store, store), self._device_for(store)
            if agent := self._kept.get(owner):
                self._kept[owner] = None
            elif device is self._device:
                agent, self._unused = self._unused, None
        agent = agent or Agent(self.settings, device, serving=False)
        try:
            if store not in agent.stores:
                agent.register(store)
        except TransportError:
            agent.close()
            raise
        return agent

    def close_unused(self) -> None:
        with self._lock:
            agent, self._unused = self._unused, None
        if agent:
            agent.close()

    def close(self) -> None:
        with self._lock:
            for store in list(self._kept):
                self.release(store)
            self.close_unused()
            while self._serving:
                self._serving.popitem()[1].close()
