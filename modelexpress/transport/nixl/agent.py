"""One NIXL agent, and the memory that is registered with it."""

import contextlib
import os
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import torch

from modelexpress.errors import ModelExpressError, TransportError
from modelexpress.model.device.accelerator import HOST, accelerator_for, device_in_use
from modelexpress.model.weights import Weights
from modelexpress.settings import Settings
from modelexpress.transport.nixl.nics import has_efa, pinned_port
from modelexpress.transport.nixl.reach import has_rdma

# NIXL's Python wrapper fixes this at 0, with which an idle progress thread spins a whole core.
_PROGRESS_DELAY_US = 100_000
# A pulling agent has a worker for each lane of a link.
LANES = 2
_NOT_FOR_GPUS = ["tcp", "cuda_ipc", "rocm_ipc"]
_ALIASES = {"cuda": ["cuda_copy", "cuda_ipc", "gdr_copy"], "rocm": ["rocm_copy", "rocm_ipc"]}
_environment_lock = threading.Lock()


class Agent:
    def __init__(self, settings: Settings, device: torch.device, *, serving: bool) -> None:
        try:
            from nixl import _bindings
        except ImportError as error:
            raise TransportError(f"NIXL is not usable ({error}). Install it with: pip install nixl") from None
        self.api = api = _bindings
        # The only reference, so that dropping it destroys the agent. Never keep it in a local variable:
        # a traceback would keep it alive.
        self.native: Any = None
        self._registered: dict[Weights, list[Any]] = {}
        self._accelerator, backend = accelerator_for(device), backend_name(settings)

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

    def memory_kind(self, device: torch.device) -> Any:
        return self.api.DRAM_SEG if device == HOST else self.api.VRAM_SEG

    def register(self, weights: Weights) -> None:
        registered = self._registered[weights] = []
        try:
            with self.calling(TransportError, "cannot register the weights with NIXL (check `ulimit -l`)"):
                for region, device in zip(weights.regions, weights.spans.devices, strict=True):
                    ranges = [(at % 2**64, size, device.index or 0, "") for at, size in region.allocations()]
                    listed = self.api.nixlRegDList(self.memory_kind(device), ranges)
                    self.native.registerMem(listed, self.backends)
                    registered.append(listed)
        except TransportError:
            self.deregister(weights)
            raise

    def deregister(self, weights: Weights) -> None:
        for listed in self._registered.pop(weights, ()):
            with contextlib.suppress(TransportError), self.calling(TransportError, "deregistering"):
                self.native.deregisterMem(listed, self.backends)

    @contextlib.contextmanager
    def calling(self, kind: type[ModelExpressError], doing: str) -> Iterator[None]:
        """Gives the calling thread our device, and turns NIXL's exceptions, which have no common base, into `kind`."""
        try:
            with self._accelerator.active():
                yield
        except Exception as error:
            if isinstance(error, RuntimeError) or type(error) in vars(self.api).values():
                raise kind(f"{doing}: {error}") from None
            raise

    def close(self) -> None:
        for weights in list(self._registered):
            self.deregister(weights)
        with self._accelerator.active():
            self.native = None


# By settings, device, and whether they serve.
_spares: dict[tuple[Settings, torch.device, bool], Agent] = {}


def has_use_for_nixl(settings: Settings) -> bool:
    """An agent can take many seconds to start on a GPU host, and without RDMA it would not carry GPU memory."""
    if settings.transport != "auto":
        return settings.transport == "nixl"
    return has_rdma(settings) or device_in_use() == HOST


def start_spares(settings: Settings) -> None:
    """Makes agents before any thread of ours runs, and keeps them for the first load or share.

    UCX patches the C library's memory calls when it starts, which can crash a thread that is inside one.
    """
    if has_use_for_nixl(settings):
        with contextlib.suppress(TransportError):
            for serving in (False, True):
                if (key := (settings, device_in_use(), serving)) not in _spares:
                    _spares[key] = Agent(settings, device_in_use(), serving=serving)


def close_spares(settings: Settings) -> None:
    for key in list(_spares):
        if key[0] == settings and (agent := _spares.pop(key, None)):
            agent.close()


def agent_for(weights: Weights, settings: Settings, *, serving: bool) -> Agent:
    """An agent of the caller's own, with these weights registered."""
    agent = _spares.pop((settings, weights.device, serving), None) or Agent(settings, weights.device, serving=serving)
    try:
        agent.register(weights)
    except TransportError:
        agent.close()
        raise
    return agent


def backend_name(settings: Settings) -> str:
    """UCX can only emulate a read on EFA."""
    if settings.nixl_backend != "AUTO":
        return settings.nixl_backend
    return "LIBFABRIC" if has_efa() else "UCX"


@contextlib.contextmanager
def _backend_parameters(settings: Settings, device: torch.device, workers: int) -> Iterator[dict[str, str]]:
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
        if device != HOST or "UCX_TLS" in os.environ:
            overrides["UCX_TLS"] = without(os.environ.get("UCX_TLS", ""), ["tcp"] if device == HOST else _NOT_FOR_GPUS)
    if nic := _pinned_nic(settings, device):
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


def _pinned_nic(settings: Settings, device: torch.device) -> str:
    if device.type != "cuda" or not settings.rdma_nic_pin:
        return ""
    gpu: Any = torch.cuda.get_device_properties(device)
    return pinned_port(settings.rdma_nic_pin, f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")


def without(transports: str, unwanted: list[str]) -> str:
    """A value of UCX_TLS that allows all that `transports` does, but for the `unwanted`."""
    given = [name for name in transports.removeprefix("^").split(",") if name]
    names = [kept for name in given for kept in _ALIASES.get(name, [name]) if kept.lstrip("\\") not in unwanted]
    if transports.startswith("^"):
        return "^" + ",".join([*names, *unwanted])
    return "^" + ",".join(unwanted) if "all" in names or not given else ",".join(names or ["self"])
