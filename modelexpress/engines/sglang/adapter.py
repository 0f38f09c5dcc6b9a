"""Fills and describes one SGLang model, as the target of a `Load`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from sglang.srt.model_loader.loader import DefaultModelLoader, post_load_weights
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args
from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.models import empty_parameters, reclaim
from modelexpress.engines.process import process
from modelexpress.engines.sglang import private
from modelexpress.engines.sglang.caches import describe
from modelexpress.engines.sglang.facts import SCOPE, experts_held, model_facts
from modelexpress.engines.sglang.identity import describe_shard, source_identity, worker_rank
from modelexpress.engines.sglang.storage import Storage
from modelexpress.errors import IdentityError, ModelExpressError, SettingsError, WeightsError
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.status import StartLimit
from modelexpress.load.vote import Ballot, vote
from modelexpress.model.backup import Backup
from modelexpress.model.build.record import Build, Leftovers, PlaceholderBuild, StorageBuild
from modelexpress.model.contents import ModelContents
from modelexpress.model.weights import Weights
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings

T = TypeVar("T")


class SglangAdapter:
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
        self.can_read_storage = self._storage.has_weight_files()
        self._voters = _voters(model_config)
        self.is_leader = not (self._voters and self._voters.rank_in_group)
        self._groups = [self._voters.cpu_group] if self._voters and self._voters.world_size > 1 else []

    def vote(self, ballot: Ballot) -> Ballot:
        return vote(self._groups, ballot)

    def attempt(self, step: Callable[[], T]) -> T:
        return attempt(step)

    def install_caches(self) -> None:
        if not self._model_config.is_draft_model:
            process.caches.install(
                lambda: _settings(self._load_config),
                lambda: describe(self._storage.model_name, self._model_config, self._device),
            )

    def identify(self) -> tuple[Worker, SourceIdentity, int]:
        self.worker = process.worker(_settings(self._load_config))
        identity = source_identity(self._load_config, self._model_config, self._storage)
        if not self._voters:
            raise IdentityError("a draft that runs on a part of a pipeline stage is not shared")
        self._revision = identity.revision
        # These may fail, so they come before a vote, and not in `prepare`, whose post-processing may hold collectives.
        ModelContents(self.model, SCOPE)
        # SGLang gives one rotary module to every model of the process, so a failed pull must not spoil it.
        self._rotary = Backup.of_modules(private.ROTARY_CACHE.imported().values(), SCOPE)
        return self.worker, identity, worker_rank()

    def claim_scope(self, *, was_refused: bool) -> str:
        return self._weights.layout.digest if self._weights and was_refused else ""

    def prepare(self, hints: Mapping[str, str]) -> Weights:
        self._holds_placeholders = True
        self._build = build = PlaceholderBuild(self.model, SCOPE, hints)
        with set_default_torch_dtype(self._model_config.dtype), build.trace:
            if not build.load_outline(self._device):
                initialize_dummy_weights(self.model)
                post_load_weights(self.model)
            DefaultModelLoader.postprocess_weights(self.model, self._device)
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

    def read_storage(self, reason: str, *, to_share: bool) -> None:
        if self._holds_placeholders:
            reclaim(self._device)
            loader = DefaultModelLoader(self._load_config)
            self.model = loader.initialize_model_for_startup(
                model_config=self._model_config, device_config=self._device_config
            )
            self._holds_placeholders = False
        if to_share:
            with contextlib.suppress(ModelExpressError):
                self._build = attempt(lambda: StorageBuild(self.model, SCOPE))
        # A model with this method does there all that its loading derives, and a target calls just that.
        build = None if hasattr(self.model, "post_load_weights") else self._build
        with build.reading() if build else contextlib.nullcontext():
            self._storage.read_into(self.model, reason)
        self._leftovers.require_gone()

    def discover_loaded(self) -> Weights:
        self._storage.require_revision(self._revision)
        return self._discover()

    def _discover(self) -> Weights:
        if self._build is None:
            raise WeightsError("the model could not be examined before it was filled")
        facts = {**model_facts(self.model, self._device), **self._storage.other_checkpoints(self.model)}
        return self._build.discover(facts)

    def hints(self) -> Mapping[str, str]:
        return self._build.hints() if self._build else {}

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


def _settings(load_config: Any) -> Settings:
    """`--modelexpress-config` wins over MX_*, except for the transport nixl, which SGLang passes when none is named."""
    if (transport := load_config.modelexpress_transport) not in ("nixl", "tcp"):
        raise SettingsError(
            f'the "{transport}" transport in --modelexpress-config is not supported. '
            'Leave it out, to use NIXL where it can and else TCP, or give "tcp".'
        )
    given: dict[str, Any] = {"server_address": load_config.modelexpress_url, "transport": transport == "tcp" and "tcp"}
    return Settings(**{name: value for name, value in given.items() if value})
