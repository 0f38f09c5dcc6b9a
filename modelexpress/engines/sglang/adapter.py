"""Fills and describes one SGLang model, as the target of a `peer.load.Load`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from sglang.srt.layers.rotary_embedding.factory import _ROPE_DICT
from sglang.srt.model_loader.loader import DefaultModelLoader, post_load_weights
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.models import empty_parameters, reclaim
from modelexpress.engines.sglang.facts import SCOPE, experts_held, model_facts
from modelexpress.engines.sglang.identity import describe_shard, source_identity, worker_rank
from modelexpress.engines.sglang.storage import Storage
from modelexpress.errors import LoadError, ModelExpressError, SettingsError, WeightsError
from modelexpress.identity.source import SourceIdentity
from modelexpress.peer.node import Node, shared_node
from modelexpress.peer.vote import Ballot, vote
from modelexpress.settings import Settings
from modelexpress.weights.backup import Backup
from modelexpress.weights.discover import discover
from modelexpress.weights.scalars import Baseline
from modelexpress.weights.survey import Survey
from modelexpress.weights.weights import Weights

T = TypeVar("T")


class SglangAdapter:
    def __init__(self, load_config: Any, model: nn.Module, model_config: Any, device_config: Any) -> None:
        self.model = model
        self._load_config, self._model_config, self._device_config = load_config, model_config, device_config
        self._device = torch.device(device_config.device)
        self._storage = Storage(load_config, model_config, device_config)
        self._baseline: Baseline | None = None
        self._weights: Weights | None = None
        self._rotary: Backup | None = None
        self._holds_placeholders = False
        self._revision = ""
        self.can_read_storage = self._storage.has_weight_files()
        # Only the last stage loads a draft. Elastic EP is never shared, and its late joiners load alone.
        groups = [get_parallel().tp_group, *([] if model_config.is_draft_model else [get_parallel().pp_group])]
        groups = [] if get_exec().moe.elastic_ep_backend else groups
        self.is_leader = not any(group.rank_in_group for group in groups)
        self._groups = [group.cpu_group for group in groups if group.world_size > 1]

    def vote(self, ballot: Ballot) -> Ballot:
        return vote(self._groups, ballot)

    def attempt(self, step: Callable[[], T]) -> T:
        return attempt(step)

    def identify(self) -> tuple[Node, SourceIdentity, int]:
        self.node = shared_node(_settings(self._load_config))
        identity = source_identity(self._load_config, self._model_config, self._storage)
        self._revision = identity.revision
        return self.node, identity, worker_rank()

    def claim_scope(self, *, was_refused: bool) -> str:
        return self._weights.layout.digest if self._weights and was_refused else ""

    def prepare(self, hints: Mapping[str, str]) -> Weights:
        self._baseline, self._holds_placeholders = Baseline.of(Survey(self.model, SCOPE)), True
        # SGLang gives one rotary module to every model of the process, so a failed pull must not spoil it.
        cached = discover(nn.ModuleList(_ROPE_DICT.values()), SCOPE)
        self._rotary = Backup(cached)
        with set_default_torch_dtype(self._model_config.dtype):
            initialize_dummy_weights(self.model)
            post_load_weights(self.model)
            DefaultModelLoader.postprocess_weights(self.model, self._device)
        self._weights = self._discover()
        return self._weights

    def adopt(self) -> None:
        """Nothing is left to refresh: all that post-processing derives has been pulled."""

    def discard(self) -> None:
        if self._rotary:
            self._rotary.restore()
        if self._holds_placeholders:
            empty_parameters(self.model)
        self._rotary = self._baseline = self._weights = None

    def read_storage(self, reason: str, *, to_share: bool) -> None:
        if self._holds_placeholders:
            reclaim(self._device)
            loader = DefaultModelLoader(self._load_config)
            self.model = loader.initialize_model_for_startup(
                model_config=self._model_config, device_config=self._device_config
            )
            self._holds_placeholders = False
        with contextlib.suppress(ModelExpressError):
            self._baseline = attempt(lambda: Baseline.of(Survey(self.model, SCOPE))) if to_share else None
        self._storage.read_into(self.model, reason)

    def discover_loaded(self) -> Weights:
        if self._storage.revision() != self._revision:
            raise LoadError("the checkpoint changed while it was being read")
        return self._discover()

    def _discover(self) -> Weights:
        if self._baseline is None:
            raise WeightsError("the model could not be examined before it was filled")
        facts = {**model_facts(self.model, self._device), **self._storage.other_checkpoints(self.model)}
        return discover(self.model, SCOPE, self._baseline, facts)

    def hints(self) -> Mapping[str, str]:
        return {}

    def describe(self) -> tuple[str, str]:
        return describe_shard(), experts_held(self.model)


def _settings(load_config: Any) -> Settings:
    """`--modelexpress-config` wins. Its transport is nixl unless one is named, so that leaves MX_TRANSPORT in force."""
    if (transport := load_config.modelexpress_transport) not in ("nixl", "tcp"):
        raise SettingsError(
            f'the "{transport}" transport in --modelexpress-config is not supported. '
            'Leave it out, to use NIXL where it can and else TCP, or give "tcp".'
        )
    given: dict[str, Any] = {"server_address": load_config.modelexpress_url, "transport": transport == "tcp" and "tcp"}
    return Settings(**{name: value for name, value in given.items() if value})
