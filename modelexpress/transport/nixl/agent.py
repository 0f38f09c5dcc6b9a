"""One NIXL agent, and the memory that is registered with it."""

import contextlib
import os
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from modelexpress.errors import ModelExpressError, TransportError
from modelexpress.pieces.regions import Device
from modelexpress.pieces.store import PieceStore
from modelexpress.settings import Settings
from modelexpress.transport.nixl.nics import has_efa, pinned_port
from modelexpress.transport.nixl.reach import has_rdma

# NIXL's Python wrapper fixes this at 0, with which an idle progress thread spins a whole core.
_PROGRESS_DELAY_US = 100_000
# A pulling agent has a worker for each lane of a link.
LANES = 2
_NOT_FOR_GPUS = ["tcp", "cuda_ipc", "rocm_ipc"]
_ALIASES = {"cuda": ["cuda_copy", "cuda_ipc", "gdr_copy"], "rocm": ["rocm_copy", "rocm_ipc"]}
# The environment belongs to the process, so its lock does too.
_environment_lock = threading.Lock()

_Range = tuple[int, int, int, str]


class Agent:
    def __init__(self, settings: Settings, device: Device, *, serving: bool) -> None:
        try:
            from nixl import _bindings
        except ImportError as error:
            raise TransportError(f"NIXL is not usable ({error}). Install it with: pip install nixl") from None
        self.api = api = _bindings
        # The only reference, so that dropping it destroys the agent. Never keep it in a local variable:
        # a traceback would keep it alive.
        self.native: Any = None
        self.stores: dict[PieceStore, list[tuple[Any, list[_Range]]]] = {}  # With the ranges of each region.
        self._users: Counter[_Range] = Counter()
        self._device, backend = device, backend_name(settings)

        config = api.nixlAgentConfig()
        # Between processes of one host a read needs no answer, and a source that never listens cannot be upset.
        must_answer = settings.transport == "nixl" or backend != "UCX" or has_rdma(settings)
        config.useProgThread, config.useListenThread = serving and must_answer, False
        config.pthrDelay, config.syncMode = _PROGRESS_DELAY_US, api.NIXL_THREAD_SYNC_RW
        try:
            with self.calling(TransportError, f"cannot start NIXL's {backend} back end"):
                self.native = api.nixlAgent(f"mx-{secrets.token_hex(8)}", config)
                with _environment_lock, _backend_parameters(settings, device, 1 if serving else LANES) as parameters:
                    self.backends = [self.native.createBackend(backend, parameters)]
        except TransportError:
            self.close()
            raise

    def memory_kind(self, device: Device) -> Any:
        return self.api.DRAM_SEG if device.is_host else self.api.VRAM_SEG

    def register(self, store: PieceStore) -> None:
        """A model and its draft can lie in one allocation, which is then registered once for both."""
        self.stores[store] = registered = []
        try:
            for region in store.regions:
                kind = self.memory_kind(region.device)
                ranges = [(at % 2**64, size, region.device.index, "") for at, size in region.allocations()]
                with self.calling(TransportError, "cannot register the weights with NIXL (check `ulimit -l`)"):
                    if new := [each for each in ranges if not self._users[each]]:
                        self.native.registerMem(self.api.nixlRegDList(kind, new), self.backends)
                self._users.update(ranges)
                registered.append((kind, ranges))
        except TransportError:
            self.deregister(store)
            raise

    def deregister(self, store: PieceStore) -> None:
        for kind, ranges in self.stores.pop(store, ()):
            self._users -= Counter(ranges)
            with contextlib.suppress(TransportError), self.calling(TransportError, "deregistering"):
                if unused := [each for each in ranges if not self._users[each]]:
                    self.native.deregisterMem(self.api.nixlRegDList(kind, unused), self.backends)

    def describe(self, store: PieceStore) -> bytes:
        """What a reader needs to reach `store`. It leaves out other stores if it can, since NIXL may not find an
        address among ranges that overlap."""
        with self.calling(TransportError, "cannot describe the NIXL agent"):
            if len(self.stores) == 1 or len(self.stores[store]) != 1:
                return bytes(self.native.getLocalMD())
            return bytes(
                self.native.getLocalPartialMD(self.api.nixlRegDList(*self.stores[store][0]), True, self.backends)
            )

    @contextlib.contextmanager
    def calling(self, kind: type[ModelExpressError], doing: str) -> Iterator[None]:
        """Gives the calling thread our device, and turns NIXL's exceptions, which have no common base, into `kind`."""
        try:
            with self._device.active():
                yield
        except Exception as error:
            if isinstance(error, RuntimeError) or type(error) in vars(self.api).values():
                raise kind(f"{doing}: {error}") from None
            raise

    def close(self) -> None:
        for store in list(self.stores):
            self.deregister(store)
        with self._device.active():
            self.native = None


def backend_name(settings: Settings) -> str:
    """UCX can only emulate a read on EFA."""
    if settings.nixl_backend != "AUTO":
        return settings.nixl_backend
    return "LIBFABRIC" if has_efa() else "UCX"


@contextlib.contextmanager
def _backend_parameters(settings: Settings, device: Device, workers: int) -> Iterator[dict[str, str]]:
    if backend_name(settings) != "UCX":
        if settings.is_closed:
            raise TransportError("LIBFABRIC is open to other hosts, which needs a token")
        yield {}
        return
    # Without a NIC, UCX has only shared memory to connect by. Its keepalive would add a handshake, and a source
    # segfaults if it gets that handshake from a reader that has since gone. The lease notices a dead peer instead.
    options = [] if has_rdma(settings) else ["MM_ERROR_HANDLING=y", "KEEPALIVE_INTERVAL=inf"]
    overrides = {}
    if settings.transport == "nixl":
        options += ["TCP_TX_SEG_SIZE=256K", "TCP_RX_SEG_SIZE=256K"]
    else:
        # A read over UCX's own TCP can abort its source, and an emulated one is far slower than our TCP. UCX's CUDA
        # IPC would keep a source's memory mapped for good, so our own takes its place.
        options += ["TLS=^tcp", "PROTO_EMULATION_ENABLE=n"]
        if not device.is_host or "UCX_TLS" in os.environ:
            overrides["UCX_TLS"] = without(os.environ.get("UCX_TLS", ""), ["tcp"] if device.is_host else _NOT_FOR_GPUS)
    if settings.rdma_nic_pin and (gpu := device.pci_address()) and (nic := pinned_port(settings.rdma_nic_pin, gpu)):
        overrides["UCX_NET_DEVICES"] = nic
    if settings.is_closed:  # UCX would listen on every NIC.
        overrides["UCX_NET_DEVICES"] = "lo"
    with _environment(overrides):
        yield {"ucx_error_handling_mode": "peer", "num_workers": str(workers), "engine_config": ",".join(options)}


@contextlib.contextmanager
def _environment(overrides: dict[str, str]) -> Iterator[None]:
    """The environment wins over engine_config. It is put back, since the engine's own agents read it too."""
    before = {name: os.environ.get(name) for name in overrides}
    os.environ.update(overrides)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def without(transports: str, unwanted: list[str]) -> str:
    """A value of UCX_TLS that allows all that `transports` does, but for the `unwanted`."""
    given = [name for name in transports.removeprefix("^").split(",") if name]
    names = [kept for name in given for kept in _ALIASES.get(name, [name]) if kept.lstrip("\\") not in unwanted]
    if transports.startswith("^"):
        return "^" + ",".join([*names, *unwanted])
    return "^" + ",".join(unwanted) if "all" in names or not given else ",".join(names or ["self"])
