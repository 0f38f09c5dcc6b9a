"""Fills and describes one SGLang model, as the target of a `Load`."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

import torch
from sglang.srt.model_loader.loader import DefaultModelLoader, post_load_weights
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args
from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.load.family import PartsRecord
from modelexpress.engines.load.models import empty_parameters, reclaim
from modelexpress.engines.process import process
from modelexpress.engines.sglang import private
from modelexpress.engines.sglang.caches import describe
from modelexpress.engines.sglang.facts import PER_RANK, SCOPE, expert_layers, expert_maps, experts_held, library_facts
from modelexpress.engines.sglang.identity import describe_shard, source_identity, worker_rank
from modelexpress.engines.sglang.storage import Storage
from modelexpress.engines.voters import Voters
from modelexpress.errors import IdentityError, ModelExpressError, SettingsError, WeightsError
from modelexpress.files.small import share_in_background
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.family.files import Files
from modelexpress.load.status import StartLimit
from modelexpress.model.backup import Backup
from modelexpress.model.build.record import Build, Leftovers, OutlineBuild, PlaceholderBuild, StorageBuild
from modelexpress.model.build.repeat import RepeatedRandoms
from modelexpress.model.contents import ModelContents
from modelexpress.model.weights import Weights
from modelexpress.parts.description import Description
from modelexpress.parts.feed import Feed
from modelexpress.parts.slices import Form
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings


class SglangAdapter(Voters):
    start_limit: StartLimit | None = None

    def __init__(self, load_config: Any, model: nn.Module, model_config: Any, device_config: Any) -> None:
        self.model = model
        self._load_config, self._model_config, self._device_config = load_config, model_config, device_config
        self._device = torch.device(device_config.device)
        self._storage = Storage(load_config, model_config, device_config)
        self._build: Build | None = None
        self._leftovers = Leftovers()
        self._weights: Weights | None = None
        self._rotary: Backup | None = None
        self._holds_placeholders = False
        self._revision = ""
        self.moves_experts: bool = get_exec().moe.enable_eplb and not model_config.is_draft_model
        self._parts = PartsRecord(SCOPE, PER_RANK, expert_layers, self.moves_experts)
        self.family = self
        self.can_read_storage = self._storage.has_weight_files()
        self._voters = _voters(model_config)
        super().__init__([self._voters] if self._voters else [])

    def install_caches(self) -> None:
        if not self._model_config.is_draft_model:
            process.caches.install(
                lambda: settings_of(self._load_config),
                lambda: describe(self._storage.model_name, self._model_config, self._device),
            )

    def after_loading(self, *, is_shared: bool) -> None:
        if is_shared and self.is_leader:
            share_in_background(self.worker, self._storage.location, self._storage.commit, self._storage.hub_cache)
        if not self._model_config.is_draft_model:
            process.caches.wait_if_another_compiles(self)

    def identify(self) -> tuple[Worker, SourceIdentity, int]:
        self.worker = process.worker(settings_of(self._load_config))
        identity = source_identity(self._load_config, self._model_config, self._storage)
        if not self._voters:
            raise IdentityError("a draft that runs on a part of a pipeline stage is not shared")
        self._revision = identity.revision
        # These may fail, so they come before a vote, and not in `prepare`, whose post-processing may hold collectives.
        ModelContents(self.model, SCOPE)
        # SGLang gives one rotary module to every model of the process, so a failed pull must not spoil it.
        self._back_up_rotary()
        return self.worker, identity, worker_rank()

    def _back_up_rotary(self) -> None:
        self._rotary = self._rotary or Backup.of_modules(private.ROTARY_CACHE.imported().values(), SCOPE)

    def claim_scope(self, *, was_refused: bool) -> str:
        return self._weights.layout.digest if self._weights and was_refused else ""

    def prepare(self, hints: Mapping[str, str]) -> Weights:
        self._begin_placeholders()
        self._build = build = PlaceholderBuild(self.model, SCOPE, hints)
        with set_default_torch_dtype(self._model_config.dtype), build.trace:
            if not build.load_outline(self._device):
                with RepeatedRandoms():  # type: ignore[no-untyped-call]
                    initialize_dummy_weights(self.model)
                post_load_weights(self.model)
            DefaultModelLoader.postprocess_weights(self.model, self._device)
        return self._discover_placeholders(build)

    def prepare_parts(self, feed: Feed) -> tuple[Weights, Description]:
        self._begin_placeholders()
        self._build = build = OutlineBuild(self.model, SCOPE)
        with set_default_torch_dtype(self._model_config.dtype), self._parts.feeding(self.model, build, feed):
            DefaultModelLoader.postprocess_weights(self.model, self._device)
        weights = self._discover_placeholders(build)
        return weights, cast(Description, self.describe_loaded(weights))

    def _begin_placeholders(self) -> None:
        self._replace_used_model()
        self._back_up_rotary()
        self._holds_placeholders = True

    def _discover_placeholders(self, build: PlaceholderBuild) -> Weights:
        self._weights = self._discover()
        build.require_filled_by(self._weights)
        return self._weights

    def adopt(self) -> None:
        """Nothing is left to refresh: all that post-processing derives has been pulled."""
        if self._rotary:
            self._rotary.close()
        self._rotary = None

    def discard(self) -> None:
        if self._rotary:
            self._rotary.restore()
        if self._holds_placeholders:
            empty_parameters(self.model)
        if isinstance(self._build, PlaceholderBuild):
            self._leftovers = self._build.undo()
        self._rotary = self._weights = self._build = None
        self._parts.forget()

    def _replace_used_model(self) -> None:
        if self._holds_placeholders:
            reclaim(self._device)
            loader = DefaultModelLoader(self._load_config)
            self.model = loader.initialize_model_for_startup(
                model_config=self._model_config, device_config=self._device_config
            )
            self._holds_placeholders = False

    def read_storage(self, reason: str, *, to_share: bool) -> None:
        self._replace_used_model()
        if to_share:
            with contextlib.suppress(ModelExpressError):
                self._build = attempt(lambda: StorageBuild(self.model, SCOPE))
        with contextlib.ExitStack() as following:
            if self._build:
                following.enter_context(self._build.reading())
                following.enter_context(self._parts.following(self.model))
            self._storage.read_into(self.model, reason)
        self._leftovers.require_gone()

    def discover_loaded(self) -> Weights:
        self.require_same_checkpoint()
        return self._discover()

    def require_same_checkpoint(self) -> None:
        self._storage.require_revision(self._revision)

    def open_files(self, forms: Mapping[str, Form]) -> Files:
        return self._storage.open_files(forms)

    def describe_loaded(self, weights: Weights) -> Description | None:
        split = get_parallel().attn_tp_size, get_parallel().attn_tp_rank
        return self._parts.describe(weights, self._build, self._model_facts(), split) if self._build else None

    def _model_facts(self) -> dict[str, str]:
        return {**library_facts(self._device), **self._storage.other_checkpoints(self.model)}

    def _discover(self) -> Weights:
        if self._build is None:
            raise WeightsError("the model could not be examined before it was filled")
        return self._build.discover(
            {**self._model_facts(), **expert_maps(self.model)}, self._parts.division(self.model)
        )

    def hints(self) -> Mapping[str, str]:
        hints = self._build.hints() if self._build else {}
        # A model with this method does there all that its loading derives, and a target calls just that.
        if hasattr(self.model, "post_load_weights"):
            hints.pop("outline", None)
        return hints

    def describe(self) -> tuple[str, str]:
        return describe_shard(), experts_held(self.model)


def _voters(model_config: Any) -> Any:
    """The group of all ranks that load this model together, if there is one."""
    parallel, launched = get_parallel(), get_server_args()
    if get_exec().moe.elastic_ep_backend:
        return None  # It is never shared, and its late joiners load alone.
    if not model_config.is_draft_model or launched.pp_size == 1:
        return parallel.world_group
    # Only the last stage loads a draft, and SGLang may have narrowed `tp_group` to one attention group for it.
    return parallel.tp_group if parallel.tp_size == launched.tp_size else None


def settings_of(load_config: Any) -> Settings:
    """`--modelexpress-config` wins over MX_*, except for the transport nixl, which SGLang passes when none is named."""
    if (transport := load_config.modelexpress_transport) not in ("nixl", "tcp"):
        raise SettingsError(
            f'the "{transport}" transport in --modelexpress-config is not supported. '
            'Leave it out, to use NIXL where it can and else TCP, or give "tcp".'
        )
    given: dict[str, Any] = {"server_address": load_config.modelexpress_url, "transport": transport == "tcp" and "tcp"}
    return Settings(**{name: value for name, value in given.items() if value})
