"""The `modelexpress` weight-transfer back end."""

import contextlib
import functools
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from modelexpress.engines.process import process
from modelexpress.engines.refit.graphs import FixedScales
from modelexpress.engines.refit.plan import Plan, borrowed_by, for_draft, for_main_model, plan_models
from modelexpress.engines.refit.session import Session
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.hooks import install_hooks
from modelexpress.engines.vllm.ranks import Ranks
from modelexpress.engines.vllm.refit import planning, reload
from modelexpress.engines.vllm.refit.connectors import refuse_lasting_stores
from modelexpress.engines.vllm.refit.failures import WorkerFailures
from modelexpress.engines.vllm.refit.versions import Versions
from modelexpress.errors import SettingsError
from modelexpress.refit import names
from modelexpress.refit.receiver.receiver import Receiver
from modelexpress.refit.run.bucket import store_url
from modelexpress.refit.run.run import Version
from modelexpress.refit.run.stored import store_of_trainer
from modelexpress.settings import Settings

# The keys of NVIDIA's package that tune its local checkpoints and leases, which we do not have.
_UNNEEDED = (
    *("initial_serving_version_id", "initial_base_version_id", "seed_checkpoint_path", "refit_checkpoint_dir"),
    *("refit_checkpoint_max_size_gb", "registration_ttl_seconds", "lease_ttl_seconds", "max_transfer_attempts"),
    *("max_replay_chain_length", "rpc_timeout_seconds"),
)


@dataclass
class ModelExpressWeightTransferInitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    run: str = ""  # MX_RUN's by default, or else the model's name.
    version_id: str | int | None = None  # To pull in the background.
    optional: str = ""  # A pattern for the parameters that a version need not fill.
    forms: str = ""  # The digest of that version's names and shapes.
    token: str = ""  # Of its publication, since an earlier job may have used the name.
    # These are as in NVIDIA's package.
    model_name: str | None = None
    server_url: str | None = None
    object_storage_type: str | None = None
    object_storage_endpoint_url: str | None = None
    object_storage_region_name: str | None = None


@dataclass
class ModelExpressWeightTransferUpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    version_id: str | int


class ModelExpressWeightTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = ModelExpressWeightTransferInitInfo
    update_info_cls = ModelExpressWeightTransferUpdateInfo
    supports_draft_weight_update = False  # A draft is updated together with its main model.

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        install_hooks(vllm_config)  # To hear of sleep and of the draft, whichever loader built the model.
        self.draft: nn.Module | None = None
        self._scales = FixedScales(model, private.KV_SCALES, reload.keeps_first_scales)
        self._session = Session(self)
        self._failures = WorkerFailures(vllm_config, self._session)

    def parse_init_info(self, init_dict: dict[str, Any]) -> ModelExpressWeightTransferInitInfo:
        known = {each.name for each in fields(self.init_info_cls)}
        if unknown := sorted(init_dict.keys() - known - set(_UNNEEDED)):
            remedy = "A trainer must send with modelexpress too, and not over NCCL"
            raise SettingsError(f"Invalid init_info: the modelexpress back end has no {unknown[0]}. {remedy}.")
        return self.init_info_cls(**{name: value for name, value in init_dict.items() if name in known})

    def init_transfer_engine(self, init_info: ModelExpressWeightTransferInitInfo) -> None:
        """Names the run, and may start a pull while the engine serves, since it opens no update in vLLM."""
        self._session.agreement(is_serving=True).on(lambda: self._follow(init_info))

    def _follow(self, info: ModelExpressWeightTransferInitInfo) -> None:
        settings = Settings(server_address=info.server_url) if info.server_url else Settings()
        run = info.run or (not info.model_name and settings.run.partition("@")[0])
        run = run or names.run_of_model(info.model_name or self.model_config.model)
        store = ""
        if info.object_storage_type and not settings.refit_store:
            options = {"endpoint": info.object_storage_endpoint_url, "region": info.object_storage_region_name}
            store = store_url(store_of_trainer(run, process.worker(settings)), **options)
        self._session.follow(run, info.optional, settings, store)
        if info.version_id is not None:
            self._session.follower.prefetch(names.checked("version_id", info.version_id), info.forms, info.token)

    def start_weight_update(self) -> None:
        """Nothing changes before every rank has pulled."""

    def receive_weights(self, update_info: ModelExpressWeightTransferUpdateInfo) -> None:
        """Also installs, since vLLM 0.32 cannot start another update after a failure in `finish_weight_update`."""
        publication = self._session.update(update_info.version_id)
        if versions := Versions.of(self.model):
            follower = self._session.follower
            versions.share(follower.receiver.worker, publication, follower.plan.kept)

    def finish_weight_update(self) -> None:
        """The version was installed and shared in `receive_weights`."""

    def shutdown(self) -> None:
        self._session.close()

    # The rest is what the session asks of an engine.

    def voters(self, timeout: float, *, is_serving: bool) -> Ranks:
        return Ranks(self.vllm_config, self.model_config, timeout, across_dp=not is_serving)

    def begin_following(self) -> str:
        reload.refuse_unreloadable(self.vllm_config, self.model, self.device)
        refuse_lasting_stores(self.vllm_config)
        return f"rank {Ranks(self.vllm_config, self.model_config).worker_rank()}"

    def plan(self, receiver: Receiver, version: Version, optional: str) -> Plan:
        main = functools.partial(planning.plan, self.model, version, optional, ())
        if (draft := self.draft) is None:
            return plan_models(receiver, version, main)

        def plan_draft(tensors: Any) -> Plan:
            reload.refuse_unreloadable(self.vllm_config, draft, self.device)
            return planning.plan(draft, version, optional, borrowed_by(draft, self.model), tensors)

        is_built_in = self._draft_config.model == self.model_config.model
        return plan_models(receiver, version, main, [plan_draft], are_built_in=is_built_in)

    @property
    def _draft_config(self) -> Any:
        return self.vllm_config.speculative_config.draft_model_config

    def install(self, receiver: Receiver, plan: Plan) -> None:
        versions = Versions.of(self.model)
        with receiver.tensors() as tensors:
            # The draft comes first, so that the layers which it borrows end with the main model's values.
            for draft_plan in plan.drafts.values():
                process.drop_shares_of(self.draft)
                reload.install(self.draft, self._draft_config, self.device, for_draft(tensors), draft_plan)
            with versions.reloading(will_share=not plan.kept) if versions else contextlib.nullcontext():
                reload.install(self.model, self.model_config, self.device, for_main_model(tensors), plan)
        self._scales.require_unchanged()
        torch.accelerator.synchronize()

    def refuse_to_serve(self, fault: str) -> None:
        self._failures.refuse_to_serve(fault)
