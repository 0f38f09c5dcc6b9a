"""The `modelexpress` weight-transfer back end."""

import contextlib
import logging
import re
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from modelexpress.engines.process import process
from modelexpress.engines.vllm.hooks import install_hooks
from modelexpress.engines.vllm.ranks import Ranks
from modelexpress.engines.vllm.refit import reload
from modelexpress.engines.vllm.refit.failures import WorkerFailures
from modelexpress.engines.vllm.refit.follower import Follower
from modelexpress.engines.vllm.refit.versions import Versions
from modelexpress.errors import ModelExpressError, RefitError, SettingsError
from modelexpress.load.target import Agreement
from modelexpress.refit import names
from modelexpress.refit.names import Publication
from modelexpress.serve import metrics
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
        install_hooks(vllm_config)  # To hear of sleep, whichever loader built the model.
        self._failures = WorkerFailures(vllm_config)
        self._follower: Follower | None = None

    def init_transfer_engine(self, init_info: ModelExpressWeightTransferInitInfo) -> None:
        """Names the run, and may start a pull while the engine serves, since it opens no update in vLLM."""
        self._agreement(across_dp=False).on(lambda: self._follow(init_info))

    def _agreement(self, *, across_dp: bool) -> Agreement:
        timeout = Settings().refit_timeout + _VOTE_MARGIN_SECONDS
        return Agreement(Ranks(self.vllm_config, self.model_config, timeout, across_dp=across_dp), "failed")

    def _follow(self, info: ModelExpressWeightTransferInitInfo) -> None:
        run = names.checked("run", info.run or Settings().run.partition("@")[0])
        try:
            re.compile(info.optional)
        except (re.error, TypeError) as error:
            raise SettingsError(f"optional must be a regular expression: {error}") from None
        if not self._follower or (self._follower.receiver.run.name, self._follower.optional) != (run, info.optional):
            self.shutdown()
            reload.refuse_unreloadable(self.vllm_config, self.model, self.device)
            rank = Ranks(self.vllm_config, self.model_config).worker_rank()
            self._follower = Follower(run, self.model, info.optional, f"rank {rank}")
        if info.version_id is not None:
            self._follower.prefetch(names.checked("version_id", info.version_id))

    @property
    def _following(self) -> Follower:
        if not self._follower:
            raise RefitError("no run is named. Call init_weight_transfer_engine with one first.")
        return self._follower

    def start_weight_update(self) -> None:
        """Nothing changes before every rank has pulled."""

    def receive_weights(self, update_info: ModelExpressWeightTransferUpdateInfo) -> None:
        """Also installs, since vLLM 0.32 cannot start another update after a failure in `finish_weight_update`."""
        self._failures.is_unchanged = False
        agree, name = self._agreement(across_dp=True), update_info.version_id
        try:
            chosen = agree.on_text(lambda: self._pulled(name).revision)
            publication = agree.on(lambda: self._holding(chosen))
        except ModelExpressError as error:
            metrics.REFITS["failed"].inc()
            process.check("a failed update", only_withdrawn=True)
            self._failures.is_unchanged = not self._failures.fault
            state = self._failures.fault or "the weights are unchanged"
            raise RefitError(f"version {name} was not installed, and {state}: {error}", kind=error.kind) from None
        started, process.version = time.monotonic(), publication
        self._failures.refuse_to_serve(f"the install of {publication} failed")
        try:
            with metrics.REFIT_SECONDS["install"].time():
                agree.on(self._install)
        except ModelExpressError as error:
            metrics.REFITS["failed"].inc()
            raise RefitError(
                f"the install of {publication} failed, and this replica must not serve until an update succeeds: "
                f"{error}",
                kind=error.kind,
            ) from None
        self._failures.serve()
        metrics.REFITS["installed"].inc()
        log.info(
            "installed: run=%s version=%s seconds=%.2f",
            publication.run,
            publication.version,
            time.monotonic() - started,
        )
        # The digests are taken now, since anything may happen to the weights before the driver's next call.
        if versions := Versions.of(self.model):
            versions.share(self.model, process.worker(), publication, self._following.plan.kept)

    def _pulled(self, name: str | int) -> Publication:
        process.require_awake()
        return self._following.pulled(names.checked("version_id", name))

    def _holding(self, revision: str) -> Publication:
        if not (publication := self._following.receiver.held) or publication.revision != revision:
            raise RefitError("the ranks pulled different publications under that name. Update again.")
        return publication

    def _install(self) -> None:
        follower, versions = self._following, Versions.of(self.model)
        with versions.reloading() if versions else contextlib.nullcontext(), follower.receiver.tensors() as tensors:
            reload.install(self.model, self.model_config, self.device, tensors, follower.plan)
        torch.accelerator.synchronize()

    def finish_weight_update(self) -> None:
        """The version was installed and shared in `receive_weights`."""

    def shutdown(self) -> None:
        follower, self._follower = self._follower, None
        if follower:
            follower.close()
