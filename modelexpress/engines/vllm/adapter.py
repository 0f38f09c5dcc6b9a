"""Builds, loads and describes one vLLM model, for `engines.replica`."""

import contextlib
import functools
import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from vllm import distributed
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.weight_tying import _get_untied_lm_head
from vllm.utils.torch_utils import set_default_torch_dtype

from modelexpress.engines.replica import guarded
from modelexpress.engines.vllm.cpu import HeldPacking, refuse_opaque
from modelexpress.engines.vllm.facts import SCOPE, experts_held, model_facts
from modelexpress.engines.vllm.identity import is_draft, source_identity, topology_of
from modelexpress.engines.vllm.storage import Storage
from modelexpress.engines.vllm.undo import BuildMarks
from modelexpress.errors import IdentityError, LoadError, WeightsError
from modelexpress.identity.source import SourceIdentity
from modelexpress.identity.topology import Position
from modelexpress.peer.node import NO_REGISTRY, Node
from modelexpress.settings import Settings
from modelexpress.weights.discover import discover
from modelexpress.weights.scalars import Baseline
from modelexpress.weights.survey import Survey
from modelexpress.weights.weights import Weights


@functools.cache
def _node(settings: Settings) -> Node:
    """A model and its draft share one, so that a missing registry is waited for once."""
    return Node(settings)


class VllmAdapter:
    def __init__(self, config: Any, model_config: Any, prefix: str, storage: Storage) -> None:
        self._config, self._model_config, self._prefix, self._storage = config, model_config, prefix, storage
        self._device = torch.device(config.load_config.device or config.device_config.device)
        self._packing = HeldPacking()
        self._marks: BuildMarks | None = None
        self._model: nn.Module | None = None
        self._baseline: Baseline | None = None

    def groups(self) -> Sequence[torch.distributed.ProcessGroup]:
        # Elastic EP is never shared, and its late joiners load without us.
        if self._config.parallel_config.enable_elastic_ep:
            return []
        groups = self._coordinators()
        if is_draft(self._config, self._model_config):
            del groups["pp"]  # Only the last stage loads a draft.
        return [group.cpu_group for group in groups.values() if group.world_size > 1]

    @staticmethod
    def _coordinators() -> dict[str, Any]:
        return {
            "tp": distributed.get_tp_group(),
            "pcp": distributed.get_pcp_group(),
            "pp": distributed.get_pp_group(),
            "dp": distributed.get_dp_group(),
        }

    def node(self) -> Node:
        settings = Settings()
        if not settings.server_address:
            raise LoadError(NO_REGISTRY)
        return _node(settings)

    def identify(self) -> tuple[SourceIdentity, int]:
        identity = source_identity(self._config, self._model_config, self._storage, self._prefix)
        return identity, topology_of(self._config, self._model_config).worker_rank(self._position())

    def revision(self) -> str:
        return self._storage.revision()

    def _position(self) -> Position:
        topology, groups = topology_of(self._config, self._model_config), self._coordinators()
        for axis, group in groups.items():
            if group.world_size != getattr(topology, axis):
                raise IdentityError(
                    f"vLLM's {axis} group has {group.world_size} ranks, but its config says {getattr(topology, axis)}"
                )
        return Position(**{axis: group.rank_in_group for axis, group in groups.items()})

    def build_placeholder(self, hints: Mapping[str, str]) -> None:
        self._marks = BuildMarks(self._config, self._model_config)
        load_config = type(self._config.load_config)(load_format="dummy")
        self._build(_PlaceholderLoader(load_config, own_head=hints.get("head") == "own"))

    def load_from_storage(self, reason: str, *, to_share: bool) -> None:
        self._storage.require_weight_files(reason)
        loader = self._storage.loader()
        if to_share:
            self._build(loader)
        else:
            self._model = self._load_with(loader)

    def _build(self, loader: Any) -> None:
        """vLLM's own sequence, with a note taken of the model between its construction and its loading."""
        load_weights = loader.load_weights

        def note_then_load(model: nn.Module, model_config: Any) -> None:
            self._model = model
            self._baseline, _ = guarded(lambda: Baseline.of(Survey(model, SCOPE)))
            load_weights(model, model_config)

        loader.load_weights = note_then_load
        try:
            with self._packing.holding() if self._device.type == "cpu" else contextlib.nullcontext():
                self._model = self._load_with(loader)
        finally:
            del loader.load_weights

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

    def discover(self) -> Weights:
        if self._baseline is None:
            raise WeightsError(f"the model could not be examined before the {self._storage.format} loader filled it")
        weights = discover(self._built, SCOPE, self._baseline, model_facts(self._built, self._device))
        refuse_opaque(weights)
        return weights

    def refresh(self) -> nn.Module:
        with set_default_torch_dtype(self._model_config.dtype):
            self._packing.pack()
        if self._marks:
            self._marks.keep()
        return self._built

    def discard(self) -> None:
        if self._marks is None:
            return
        # vLLM's compile hooks can keep the modules alive, so their memory is released by hand.
        for parameter in self._model.parameters() if self._model else ():
            if not hasattr(parameter, "__tensor_flatten__"):
                parameter.data = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
        self._marks.undo()
        self._packing.forget()
        self._marks = self._model = self._baseline = None
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def hints(self) -> Mapping[str, str]:
        head = _get_untied_lm_head(self._built)
        return {"head": "own"} if head and head.lm_head.weight is not head.embed_tokens.weight else {}

    def describe(self) -> tuple[str, str]:
        return topology_of(self._config, self._model_config).describe(self._position()), experts_held(self._built)


class _PlaceholderLoader(DummyModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any, own_head: bool) -> None:
        super().__init__(load_config)
        self._own_head = own_head

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        # vLLM ties a head that equals the embeddings, as placeholders from one seed do. The source's may not.
        if (
            self._own_head
            and model_config.word_embeddings_untied_by_checkpoint
            and (head := _get_untied_lm_head(model))
        ):
            head.lm_head.weight.data.neg_()
