"""One NIXL agent with a model's memory registered."""

import contextlib
import os
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import torch

from modelexpress.errors import ModelExpressError, TransportError
from modelexpress.settings import Settings
from modelexpress.transport.nics import pinned_port
from modelexpress.transport.reach import has_rdma
from modelexpress.weights.weights import Weights

# NIXL's Python wrapper fixes this at 0, with which an idle progress thread spins a whole core.
_PROGRESS_DELAY_US = 100_000
_environment_lock = threading.Lock()


class Agent:
    def __init__(self, weights: Weights, settings: Settings, *, serving: bool, workers: int = 1) -> None:
        try:
            from nixl import _bindings
        except ImportError as error:
            raise TransportError(f"NIXL is not usable ({error}). Install it with: pip install nixl") from None
        self.api = api = _bindings
        # The only reference, so that dropping it destroys the agent. Never keep it in a local variable:
        # a traceback would keep it alive.
        self.native: Any = None
        self._registered: dict[Weights, list[Any]] = {}
        self.segments = self._segments(weights)

        weights.use_device()
        config = api.nixlAgentConfig()
        # Between processes of one host a read needs no answer, and a source that never listens cannot be upset.
        must_answer = settings.transport == "nixl" or settings.nixl_backend != "UCX" or has_rdma()
        config.useProgThread, config.useListenThread = serving and must_answer, False
        config.pthrDelay, config.syncMode = _PROGRESS_DELAY_US, api.NIXL_THREAD_SYNC_RW
        try:
            with self.errors(TransportError, f"cannot start NIXL's {settings.nixl_backend} back end"):
                self.native = api.nixlAgent(f"mx-{secrets.token_hex(8)}", config)
                with _environment_lock, _backend_parameters(weights, settings, workers) as parameters:
                    self.backends = [self.native.createBackend(settings.nixl_backend, parameters)]
            self.register(weights)
        except TransportError:
            self.close()
            raise

    def _segments(self, weights: Weights) -> list[Any]:
        return [self.api.VRAM_SEG if d.type == "cuda" else self.api.DRAM_SEG for d in weights.spans.devices]

    def register(self, weights: Weights) -> None:
        registered = self._registered[weights] = []
        with self.errors(TransportError, "cannot register the weights with NIXL (check `ulimit -l`)"):
            for region, segment, device in zip(weights.regions, self._segments(weights), devices(weights), strict=True):
                ranges = [(address, size, device, "") for address, size in region.allocations()]
                self.native.registerMem(listed := self.api.nixlRegDList(segment, ranges), self.backends)
                registered.append(listed)

    def deregister(self, weights: Weights) -> None:
        for listed in self._registered.pop(weights, ()):
            with contextlib.suppress(TransportError), self.errors(TransportError, "deregistering"):
                self.native.deregisterMem(listed, self.backends)

    @contextlib.contextmanager
    def errors(self, kind: type[ModelExpressError], doing: str) -> Iterator[None]:
        """NIXL's exceptions have no common base."""
        natives = tuple(value for name, value in vars(self.api).items() if name.endswith("Error"))
        try:
            yield
        except (RuntimeError, *natives) as error:
            raise kind(f"{doing}: {error}") from None

    def close(self) -> None:
        for weights in list(self._registered):
            self.deregister(weights)
        self.native = None


def devices(weights: Weights) -> list[int]:
    return [device.index or 0 for device in weights.spans.devices]


@contextlib.contextmanager
def _backend_parameters(weights: Weights, settings: Settings, workers: int) -> Iterator[dict[str, str]]:
    """A read over UCX's own TCP can abort its source, so only MX_TRANSPORT=nixl allows that path."""
    if settings.nixl_backend != "UCX":
        yield {}
        return
    # Without a NIC, UCX has only shared memory to connect by. Its keepalive would add a handshake, and a source
    # segfaults if it gets that handshake from a reader that has since gone. The lease notices a dead peer instead.
    options = [] if has_rdma() else ["MM_ERROR_HANDLING=y", "KEEPALIVE_INTERVAL=inf"]
    forced = settings.transport == "nixl"
    options += ["TCP_TX_SEG_SIZE=256K", "TCP_RX_SEG_SIZE=256K"] if forced else ["TLS=^tcp"]
    parameters = {"ucx_error_handling_mode": "peer", "num_workers": str(workers), "engine_config": ",".join(options)}
    overrides = {} if forced or "UCX_TLS" not in os.environ else {"UCX_TLS": without_tcp(os.environ["UCX_TLS"])}
    if nic := _pinned_nic(weights, settings):
        overrides["UCX_NET_DEVICES"] = nic
    with _environment(overrides):
        yield parameters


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


def _pinned_nic(weights: Weights, settings: Settings) -> str:
    gpus = [device for device in weights.spans.devices if device.type == "cuda"]
    if not gpus or not settings.rdma_nic_pin:
        return ""
    gpu: Any = torch.cuda.get_device_properties(gpus[0])
    return pinned_port(settings.rdma_nic_pin, f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")


def without_tcp(transports: str) -> str:
    names = [name for name in transports.removeprefix("^").split(",") if name.lstrip("\\") not in ("tcp", "")]
    if transports.startswith("^"):
        return "^" + ",".join([*names, "tcp"])
    return "^tcp" if "all" in names or not transports else ",".join(names or ["self"])
