"""Builds, loads and describes one vLLM model, as the target of a `Load`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from vllm import distributed, envs
from vllm.utils.torch_utils import set_default_torch_dtype

from modelexpress.engines.boundary import attempt
from modelexpress.engines.load.family import PartsRecord
from modelexpress.engines.load.models import empty_parameters, reclaim
from modelexpress.engines.process import process
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.identity.derive import is_draft, source_identity, takes_refits, topology_of
from modelexpress.engines.vllm.identity.facts import (
    PER_RANK,
    SCOPE,
    expert_layers,
    expert_maps,
    experts_held,
    library_facts,
)
from modelexpress.engines.vllm.load import readers
from modelexpress.engines.vllm.load.cpu import HeldPacking, refuse_opaque
from modelexpress.engines.vllm.load.storage import PlaceholderLoader, Storage
from modelexpress.engines.vllm.load.undo import BuildMarks
from modelexpress.engines.vllm.ranks import Ranks
from modelexpress.errors import ModelExpressError, WeightsError
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.family.files import Files
from modelexpress.load.status import StartLimit
from modelexpress.model.build.record import Build, Leftovers, OutlineBuild, PlaceholderBuild, StorageBuild
from modelexpress.model.build.repeat import RepeatedRandoms
from modelexpress.model.discover import FirstLoad, rediscover
from modelexpress.model.weights import Weights
from modelexpress.parts.description import Description
from modelexpress.parts.feed import Feed
from modelexpress.parts.slices import Form
from modelexpress.serve.worker import Worker


class VllmAdapter(Ranks):
    def __init__(self, config: Any, model_config: Any, prefix: str, storage: Storage) -> None:
        super().__init__(config, model_config)
        self._prefix, self._storage = prefix, storage
        self._device = torch.device(config.load_config.device or config.device_config.device)
        self._packing = HeldPacking()
        self._marks: BuildMarks | None = None
        self._model: nn.Module | None = None
        self._build: Build | None = None
        self._leftovers = Leftovers()
        self._weights: Weights | None = None
        self._revision = ""
        self.moves_experts: bool = config.parallel_config.enable_eplb and model_config.is_moe
        self._parts = PartsRecord(SCOPE, PER_RANK, expert_layers, self.moves_experts)
        self.family = self if storage.is_a_checkpoint else None
        self.can_read_storage = storage.has_weight_files()
        self.start_limit = _start_limit(config)

    def identify(self) -> tuple[Worker, SourceIdentity, int]:
        self.worker = process.worker()
        identity = source_identity(self._config, self._model_config, self._storage, self._prefix)
        self._revision = identity.revision
        return self.worker, identity, self.worker_rank()

    def claim_scope(self, *, was_refused: bool) -> str:
        """A replica that has built nothing does not know its layout, so the layout counts only after a refusal."""
        return self._weights.layout.digest if self._weights and was_refused else ""

    def prepare(self, hints: Mapping[str, str]) -> Weights:
        def load_placeholders(model: nn.Module, tracing: contextlib.ExitStack) -> None:
            self._build = build = PlaceholderBuild(model, SCOPE, hints)
            tracing.enter_context(build.trace)
            if not build.load_outline(self._device):
                with RepeatedRandoms():  # type: ignore[no-untyped-call]
                    self._dummy_loader().load_weights(model, self._model_config)
            if hints.get("head") == "own":
                _keep_head_apart(model, self._model_config)

        return self._prepare_with(load_placeholders)

    def prepare_parts(self, feed: Feed) -> tuple[Weights, Description]:
        def load_from_feed(model: nn.Module, tracing: contextlib.ExitStack) -> None:
            self._build = build = OutlineBuild(model, SCOPE)
            tracing.enter_context(self._parts.feeding(model, build, feed))

        weights = self._prepare_with(load_from_feed)
        return weights, cast(Description, self.describe_loaded(weights))

    def _dummy_loader(self) -> Any:
        return PlaceholderLoader(type(self._config.load_config)(load_format="dummy"))

    def _prepare_with(self, load: Callable[[nn.Module, contextlib.ExitStack], None]) -> Weights:
        """What `load` puts on the stack lasts until the end of post-processing."""
        self._marks = BuildMarks(self._config, self._model_config)
        with contextlib.ExitStack() as tracing:

            def load_weights(model: nn.Module, model_config: Any) -> None:
                self._model = model
                load(model, tracing)

            self._load_to_share(self._dummy_loader(), load_weights)
        self._update_offloader()
        self._weights = self.discover()
        cast(PlaceholderBuild, self._build).require_filled_by(self._weights)
        return self._weights

    def read_storage(self, reason: str, *, to_share: bool) -> None:
        self._storage.require_weight_files(reason)
        loader = self._storage.loader()
        load_weights = loader.load_weights

        def note_then_load(model: nn.Module, model_config: Any) -> None:
            self._model = model
            # What placeholders or a trainer leave untouched, the next refit may write.
            kind = StorageBuild if self._storage.is_a_checkpoint else Build
            with contextlib.suppress(ModelExpressError):
                self._build = attempt(lambda: kind(model, SCOPE))
            with contextlib.ExitStack() as following:
                if self._build:
                    following.enter_context(self._build.reading())
                if self._build and self.family and to_share:
                    following.enter_context(self._parts.following(model))
                load_weights(model, model_config)

        reader = readers.fastest(self._config, is_draft=is_draft(self._config, self._model_config))
        with readers.using(reader if self._storage.format == "auto" else ""):
            if to_share or takes_refits(self._config, self._model_config):
                self._load_to_share(loader, note_then_load)
            else:
                self._model = self._load_with(loader)
        self._leftovers.require_gone()

    def _load_to_share(self, loader: Any, load_weights: Callable[[nn.Module, Any], None]) -> None:
        """vLLM's own sequence, with our step between the model's construction and its post-processing."""
        loader.load_weights = load_weights
        try:
            with self._holding():
                self._model = self._load_with(loader)
        finally:
            del loader.load_weights

    def _update_offloader(self) -> None:
        """The prefetching offloader holds the tensors from before post-processing, until it is told to look again."""
        for layer in getattr(private.GET_OFFLOADER.imported()(), private.OFFLOADED_LAYERS.name, ()):
            private.UPDATE_OFFLOADED_LAYER.of(layer)()

    def _load_with(self, loader: Any) -> nn.Module:
        model: nn.Module = loader.load_model(
            vllm_config=self._config, model_config=self._model_config, prefix=self._prefix
        )
        return model

    @property
    def _built(self) -> nn.Module:
        if self._model is None:
            raise WeightsError("the model has not been built")
        return self._model

    def discover_loaded(self) -> Weights:
        self.require_same_checkpoint()
        self._update_offloader()
        return self.discover()

    @property
    def _examined(self) -> Build:
        if self._build is None:
            raise WeightsError(f"the model could not be examined before the {self._storage.format} loader filled it")
        return self._build

    def discover(self, *, whole: bool = False) -> Weights:
        facts = {**self._model_facts(), **expert_maps(self._built)}
        weights = self._examined.discover(facts, self._parts.division(self._built), whole=whole)
        refuse_opaque(weights)
        return weights

    def _model_facts(self) -> dict[str, str]:
        facts = {**library_facts(self._device), **self._storage.other_checkpoints(self._built)}
        if is_draft(self._config, self._model_config):
            # The runner decides which of the main model's tensors take the place of the draft's own.
            facts["the model runner"] = "V2" if getattr(self._config, private.USES_V2_RUNNER.name, True) else "V1"
        return facts

    def describe_loaded(self, weights: Weights) -> Description | None:
        tp = distributed.get_tp_group()
        return self._parts.describe(weights, self._examined, self._model_facts(), (tp.world_size, tp.rank_in_group))

    def open_files(self, forms: Mapping[str, Form]) -> Files:
        return self._storage.open_files(forms)

    def require_same_checkpoint(self) -> None:
        self._storage.require_revision(self._revision)

    def rediscover(self, first: FirstLoad) -> Weights:
        return rediscover(self._built, SCOPE, self._examined.baseline, first, self._parts.division(self._built))

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[None]:
        """The model as it was discovered, for as long as it is reloaded and discovered again."""
        self._packing.unpack()
        try:
            with self._holding():
                yield
        finally:
            self._pack()

    def _holding(self) -> contextlib.AbstractContextManager[None]:
        return self._packing.holding() if self._device.type == "cpu" else contextlib.nullcontext()

    def _pack(self) -> None:
        with set_default_torch_dtype(self._model_config.dtype):
            self._packing.pack()

    def adopt(self) -> None:
        self.finish()

    def finish(self) -> nn.Module:
        self._pack()
        if self._marks:
            self._marks.keep()
        return self._built

    def discard(self) -> None:
        if self._marks is None:
            return
        if self._model:
            empty_parameters(self._model)  # vLLM's compile hooks can keep the modules alive.
        self._marks.undo()
        if isinstance(self._build, PlaceholderBuild):
            self._leftovers = self._build.undo()
        self._packing.forget()
        self._parts.forget()
        self._marks = self._model = self._build = self._weights = None
        reclaim(self._device)

    def hints(self, *, whole: bool = False) -> Mapping[str, str]:
        head = private.FIND_UNTIED_HEAD.imported()(self._built)
        has_own_head = head and head.lm_head.weight is not head.embed_tokens.weight
        return self._examined.hints(whole=whole) | ({"head": "own"} if has_own_head else {})

    def describe(self) -> tuple[str, str]:
        return topology_of(self._config, self._model_config).describe(self.position()), experts_held(self._built)


def _start_limit(config: Any) -> StartLimit | None:
    """Only front ends in processes of their own count the time. A lone API server waits for as long as we take."""
    if private.API_SERVERS.of(config.parallel_config) > 1 or envs.VLLM_USE_RUST_FRONTEND:
        return StartLimit(envs.VLLM_ENGINE_READY_TIMEOUT_S, "VLLM_ENGINE_READY_TIMEOUT_S")
    return None


def _keep_head_apart(model: nn.Module, model_config: Any) -> None:
    """vLLM ties a head that equals the embeddings, as placeholders do. The source's may not."""
    if model_config.word_embeddings_untied_by_checkpoint and (head := private.FIND_UNTIED_HEAD.imported()(model)):
        head.lm_head.weight.data.neg_()
