"""The `modelexpress` weight-transfer back end."""

import contextlib
import logging
import re
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from modelexpress.engines.boundary import attempt
from modelexpress.engines.lifecycle import lifecycle
from modelexpress.engines.vllm import reload
from modelexpress.engines.vllm.cpu_reload import refuse_int8
from modelexpress.engines.vllm.failures import WorkerFailures
from modelexpress.engines.vllm.fields import PARALLEL_MOVES_WEIGHTS
from modelexpress.engines.vllm.ranks import Ranks
from modelexpress.engines.vllm.versions import Versions
from modelexpress.errors import ModelExpressError, RefitError, SettingsError
from modelexpress.peer.node import shared_node
from modelexpress.peer.target import Agreement
from modelexpress.peer.threads import DaemonExecutor
from modelexpress.refit import names
from modelexpress.refit.names import Stamp
from modelexpress.refit.receiver import Receiver
from modelexpress.refit.run import Version
from modelexpress.settings import Settings

log = logging.getLogger(__name__)

# A rank that runs out of time must get to say so before the others give up on it.
_VOTE_MARGIN_SECONDS = 5


@dataclass
class ModelExpressWeightTransferInitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    run: str = ""  # MX_RUN's by default.
    version_id: str | int | None = None  # To pull in the background.
    optional: str = ""  # A pattern for the parameters that a version need not fill.


@dataclass
class ModelExpressWeightTransferUpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    version_id: str | int


class ModelExpressWeightTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = ModelExpressWeightTransferInitInfo
    update_info_cls = ModelExpressWeightTransferUpdateInfo
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        self._failures = WorkerFailures(vllm_config)
        self._receiver: Receiver | None = None
        self._optional = ""
        self._ahead: tuple[str, Future[None]] | None = None  # The last pull, until an update has taken it.
        self._installed: Stamp | None = None  # Until the update is finished.

    def init_transfer_engine(self, init_info: ModelExpressWeightTransferInitInfo) -> None:
        """Also how a pull is started while the engine serves: unlike an update, it opens no session in vLLM."""
        settings = Settings()
        run = names.checked("run", init_info.run or settings.run.partition("@")[0])
        try:
            self._optional = re.compile(init_info.optional).pattern
        except (re.error, TypeError) as error:
            raise SettingsError(f"optional must be a regular expression: {error}") from None
        if not self._receiver or self._receiver.run.name != run:
            self.shutdown()
            self._receiver = Receiver(run, shared_node(settings))
        if init_info.version_id is not None:
            name = names.checked("version_id", init_info.version_id)
            self._ahead = name, self._begin(self._receiver, name, may_block=not self._receiver.is_planned())

    def _begin(self, receiver: Receiver, name: str, *, may_block: bool) -> Future[None]:
        """Only planning needs this thread. A failure is kept for the update, where all ranks learn of it."""
        earlier = [self._ahead[1]] if self._ahead else []
        found: Version | None = None

        def pull(attendance: contextlib.ExitStack) -> None:
            with attendance:
                wait(earlier)
                earlier.clear()  # Or each pull would keep all those before it alive.
                receiver.staged = None
                version = found or receiver.run.find(name)
                if receiver.is_planned(version):  # If not, the update plans again.
                    attempt(lambda: receiver.pull(version))

        try:
            with contextlib.ExitStack() as attendance:
                rank = Ranks(self.vllm_config, self.model_config).worker_rank()
                attendance.enter_context(receiver.run.attending(name, f"rank {rank}"))
                if may_block:
                    if wait(earlier, Settings().transfer_timeout).not_done:
                        raise RefitError("an earlier pull has not ended")
                    found = planned = receiver.run.find(name)
                    attempt(lambda: self._plan(receiver, planned))
                return DaemonExecutor().submit(pull, attendance.pop_all())
        except ModelExpressError as error:
            log.warning("%s", error)
            return DaemonExecutor().submit(_raise_after, earlier, error)

    def _plan(self, receiver: Receiver, version: Version) -> None:
        if moving := [name for name in PARALLEL_MOVES_WEIGHTS.split() if getattr(self.parallel_config, name)]:
            raise RefitError(f"{moving[0]} moves experts while serving, and a reload would fill their first slots")
        if self.device.type == "cpu" and self.model_config.quantization and not receiver.is_planned():
            refuse_int8(self.model)
        reload.plan(receiver, version, self.model, self._optional)

    def start_weight_update(self) -> None:
        """Nothing changes before every rank has pulled."""

    def receive_weights(self, update_info: ModelExpressWeightTransferUpdateInfo) -> None:
        """Also installs, since vLLM 0.32 cannot start another update after a failure in `finish_weight_update`."""
        timeout = Settings().transfer_timeout
        agree = Agreement(Ranks(self.vllm_config, self.model_config, timeout + _VOTE_MARGIN_SECONDS), "failed")
        name, self._installed = update_info.version_id, None
        try:
            chosen = agree.on_text(lambda: self._pulled(names.checked("version_id", name), timeout).revision)
            receiver, stamp = agree.on(lambda: self._holding(chosen))
        except ModelExpressError as error:
            lifecycle.check("a failed update", only_withdrawn=True)
            raise RefitError(f"version {name} was not installed, and the weights are unchanged: {error}") from None
        started = time.monotonic()
        self._failures.refuse_to_serve(f"the install of {stamp} failed")
        try:
            agree.on(lambda: self._install(receiver))
        except ModelExpressError as error:
            raise RefitError(
                f"the install of {stamp} failed, and this replica must not serve until an update succeeds: {error}"
            ) from None
        self._failures.serve()
        self._installed = stamp
        log.info("installed: run=%s version=%s seconds=%.2f", stamp.run, stamp.version, time.monotonic() - started)

    def _pulled(self, name: str, timeout: float) -> Stamp:
        if not (receiver := self._receiver):
            raise RefitError("no run is named. Call init_weight_transfer_engine with one first.")
        deadline = time.monotonic() + timeout
        is_fresh = self._ahead and self._ahead[0] == name and not (self._ahead[1].done() and self._ahead[1].exception())
        for may_reuse in (True, False) if is_fresh else (False,):
            job = self._ahead[1] if may_reuse and self._ahead else self._begin(receiver, name, may_block=True)
            self._ahead = "", job
            if wait([job], deadline - time.monotonic()).not_done:
                raise RefitError(f"the pull took more than MX_TRANSFER_TIMEOUT={timeout:g} s")
            job.result()
            if receiver.staged and receiver.staged.version == name:
                return receiver.staged
        raise RefitError("the trainer changed its tensors during the pull")

    def _holding(self, revision: str) -> tuple[Receiver, Stamp]:
        receiver = self._receiver
        if not receiver or not receiver.staged or receiver.staged.revision != revision:
            raise RefitError("the ranks pulled different publications under that name. Update again.")
        return receiver, receiver.staged

    def _install(self, receiver: Receiver) -> None:
        versions = Versions.of(self.model)
        with versions.reloading() if versions else contextlib.nullcontext(), receiver.tensors() as tensors:
            reload.install(self.model, self.model_config, self.device, tensors)
        torch.accelerator.synchronize()

    def finish_weight_update(self) -> None:
        stamp, self._installed = self._installed, None
        if stamp and (versions := Versions.of(self.model)):
            versions.share(self.model, shared_node(Settings()), stamp)

    def shutdown(self) -> None:
        receiver, ahead, self._receiver, self._ahead = self._receiver, self._ahead, None, None
        if receiver and ahead:
            ahead[1].add_done_callback(lambda _: receiver.close())  # Until then, bytes may land in its memory.
        elif receiver:
            receiver.close()


def _raise_after(earlier: list[Future[None]], error: Exception) -> None:
    wait(earlier)
    raise error
