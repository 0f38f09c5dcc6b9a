"""An engine's compile caches. Nothing that goes wrong here does more than leave the engine to compile."""

import contextlib
import dataclasses
import functools
import logging
import platform
import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from modelexpress import p2p_pb2
from modelexpress.caches.compile_claim import COMPILE, INSTALL, WAIT, CompileClaim, wait_until
from modelexpress.caches.exchange import Exchange
from modelexpress.caches.kinds import KINDS
from modelexpress.caches.trust import require_guard
from modelexpress.engines.boundary import attempt
from modelexpress.engines.load.models import platform_facts
from modelexpress.errors import CacheError, ModelExpressError, RegistryError, SettingsError
from modelexpress.identity.source import SourceIdentity, short_digest
from modelexpress.load.target import Agreement, Target
from modelexpress.serve import metrics
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings
from modelexpress.text import plain

log = logging.getLogger(__name__)

_COMPILERS = (
    "triton",
    "flashinfer-python",
    "deep-gemm",
    "sgl-deep-gemm",
    "tilelang",
    "nvidia-cutlass-dsl",
    "apache-tvm-ffi",
)

# A large model compiles for ten minutes or so.
_LONGEST_WAIT = 30 * 60
# The hosts of a replica list their archives within this of each other.
_OTHER_ARCHIVES_SECONDS = 3


class Description(NamedTuple):
    model: SourceIdentity  # What decides which kernels are used: the engine, the model, its sizes and dtype.
    key: Mapping[str, str]  # What the engine's own caches also depend on.
    root: Path
    slot: str
    device: torch.device
    compiles: bool = True  # Whether the engine compiles graphs. Otherwise only its libraries compile.


class Caches:
    """One rank's caches. Those of the libraries suit more replicas than the engine's own, so they are shared apart."""

    def __init__(self, worker: Callable[[Settings], Worker]) -> None:
        self._worker = worker
        self.used: set[str] = set()  # The folders of the engine's cache that this rank reads or writes.
        self.notes: dict[Path, str] = {}  # Files to add to those folders once they are finished.
        self._exchanges: list[Exchange] = []
        self._warming: list[Exchange] = []
        self._cold: tuple[Exchange, str, Worker] | None = None  # Set if this rank would have to compile.
        self._claim: CompileClaim | None = None
        self._opened_at = 0.0

    def install(self, settings: Callable[[], Settings], describe: Callable[[], Description]) -> None:
        try:
            chosen = settings()
        except SettingsError:  # The load's log line reports it.
            return
        if chosen.artifact_transfer:
            self.close()
            _or_warn("caches not installed", lambda: self._open(chosen, describe))

    def _open(self, settings: Settings, describe: Callable[[], Description]) -> None:
        worker = self._worker(settings)
        try:
            require_guard(worker)
            is_reachable = True
        except RegistryError as error:  # It may be back by the time that we have caches to share.
            is_reachable = False
            _warn("caches not installed", error)
        model, key, root, slot, device, compiles = describe()
        self._opened_at = time.monotonic()
        own_kinds = [kind for kind in KINDS if kind.engine in (None, model.backend_framework)]
        common = {**model.extra_parameters, **_platform(device)}
        for follows_engine, source_type, extras in [
            (True, p2p_pb2.MX_SOURCE_TYPE_TORCH_COMPILE_CACHE, {**common, **key}),
            (False, p2p_pb2.MX_SOURCE_TYPE_TRITON_CACHE, common),
        ]:
            identity = dataclasses.replace(model, mx_source_type=source_type, extra_parameters=extras)
            kinds = [kind for kind in own_kinds if kind.follows_engine == follows_engine]
            self._exchanges.append(
                exchange := Exchange(identity, kinds, root, slot if follows_engine else "any", worker)
            )
            self._warming.append(exchange)
            if is_reachable:
                _or_warn("caches not installed", exchange.install)
        slowest = self._exchanges[0 if compiles else 1]
        with contextlib.suppress(RegistryError):
            if is_reachable and not slowest.has_warmed_up_here() and not slowest.is_on_offer():
                self._cold = slowest, slot if compiles else "", worker

    def wait_if_another_compiles(self, target: Target) -> None:
        """Every rank calls this once it has its weights, even one that shares no caches."""
        agree, started, step = Agreement(target, "cannot wait"), time.monotonic(), WAIT
        cold, self._cold = self._cold, None
        if not agree.any_rank(cold is not None):
            return
        if cold and target.is_leader:
            # The engine's own limit must leave time to compile after all.
            longest = target.start_limit.seconds / 2 if target.start_limit else _LONGEST_WAIT
            self._claim = CompileClaim(*cold, deadline=self._opened_at + longest)
        lead = self._claim.step if self._claim else lambda: COMPILE if target.is_leader else ""

        def wait() -> None:
            nonlocal step
            while step == WAIT:
                step = agree.on_text(lead)

        with contextlib.ExitStack() as stack:
            for exchange in self._exchanges:
                _or_warn("caches not shared", functools.partial(stack.enter_context, exchange.not_compiling()))
            _or_warn("not waiting for another replica's caches", wait)
            if step == INSTALL:
                _or_warn("caches not installed", self._install_when_listed)
        metrics.CACHE_WAIT.inc(time.monotonic() - started)

    def _install_when_listed(self) -> None:
        wait_until(lambda: all(exchange.is_on_offer() for exchange in self._exchanges), _OTHER_ARCHIVES_SECONDS)
        for exchange in self._exchanges:
            _or_warn("caches not installed", exchange.install)

    def warmed_up(self) -> None:
        while self.notes:
            path, text = self.notes.popitem()
            with contextlib.suppress(OSError):  # With its cache turned off, an engine makes no folder.
                path.write_text(text)
        while self._warming:
            _or_warn("caches not shared", lambda: self._warming.pop().warmed_up(sorted(self.used)))
        if claim := self._claim:
            self._claim = None
            claim.release_once_shared()

    def close(self) -> None:
        self._warming.clear()
        if self._claim:
            self._claim.release()
        self._cold = self._claim = None
        while self._exchanges:
            self._exchanges.pop().close()


def _or_warn(outcome: str, step: Callable[[], object]) -> None:
    def run() -> None:
        try:
            step()
        except OSError as error:
            raise CacheError(f"the cache folder is not usable: {error}") from None

    try:
        attempt(run)
    except ModelExpressError as error:
        _warn(outcome, error)


def _warn(outcome: str, error: ModelExpressError) -> None:
    metrics.CACHES["failed"].inc()
    log.warning('%s: reason="%s"', outcome, plain(str(error)))


def _platform(device: torch.device) -> dict[str, str]:
    facts = platform_facts(device, _COMPILERS)
    facts |= {"python": str(sys.implementation.cache_tag), "libc": " ".join([platform.machine(), *platform.libc_ver()])}
    if device.type == "cuda":
        # Tuned kernels belong to one model of GPU, not only to its architecture.
        host = torch.backends.cpu.get_cpu_capability()
        return facts | {"gpu": torch.cuda.get_device_name(device), "cuda": str(torch.version.cuda), "cpu": host}
    # Inductor builds with -march=native, and its code would crash a CPU that lacks any one feature.
    flags = re.findall(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    return facts | {"cpu features": short_digest(str(sorted("".join(flags).split())))}
