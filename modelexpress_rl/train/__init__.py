"""The client by which a trainer's rank publishes versions. It may use `modelexpress.refit`, but no engine."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from modelexpress.errors import SettingsError
from modelexpress.refit import names
from modelexpress.refit.run.bucket import store_url
from modelexpress.refit.slices import Slice
from modelexpress.refit.trainer.trainer import Trainer
from modelexpress.settings import Settings
from modelexpress_rl.control import address_of
from modelexpress_rl.train.engines.megatron import MegatronTensorSpec
from modelexpress_rl.values import (
    FSDPTrainerContext,
    MegatronTrainerContext,
    ObjectStorageConfig,
    TrainerEngineContext,
    TrainerStagingMode,
    WeightPayloadFormat,
    WeightVersionRef,
)

__all__ = [
    "FSDPTrainerContext",
    "MegatronTrainerContext",
    "ModelExpressTrainerClient",
    "ModelExpressTrainerConfig",
    "ObjectStorageConfig",
    "TrainerEngineContext",
    "TrainerStagingMode",
    "WeightPayloadFormat",
]

_Buckets = Iterable[list[tuple[str, torch.Tensor]]]


@dataclass(frozen=True)
class ModelExpressTrainerConfig:
    device_id: int | None = None
    agent_name: str | None = None
    model_name: str | None = None
    staging_mode: TrainerStagingMode | None = None
    payload_format: WeightPayloadFormat | None = None
    worker_id: str | None = None
    server_url: str | None = None
    registration_ttl_seconds: int | None = None
    rpc_timeout_seconds: float = 30.0
    process_group: Any = None
    object_storage: ObjectStorageConfig | None = None
    engine_context: TrainerEngineContext | None = None


class StagedWeightVersionShard(NamedTuple):
    publish: Callable[[], None]


class ModelExpressTrainerClient:
    def __init__(self, config: ModelExpressTrainerConfig) -> None:
        self.model_name = (config.model_name or os.environ.get("MODEL_NAME", "")).strip()
        if not self.model_name:
            raise SettingsError("model_name is required")
        self.server_url, self.worker_id = address_of(config.server_url), config.worker_id
        self.staging_mode, self.payload_format = config.staging_mode, config.payload_format
        given = {"server_address": self.server_url}
        if store := config.object_storage:
            options = {"endpoint": store.endpoint_url, "region": store.region_name}
            given["refit_store"] = store_url(store.uri_prefix, **options)
        group = config.process_group
        place = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
        self._trainer = Trainer(names.run_of_model(self.model_name), *place, Settings(**given))
        self.source_slot_id = f"rank-{self._trainer.rank}"
        self._bound: Any = None
        self._metrics: dict[str, int | float] = {}

    @classmethod
    def initialize(cls, config: ModelExpressTrainerConfig) -> "ModelExpressTrainerClient":
        return cls(config)

    def __enter__(self) -> "ModelExpressTrainerClient":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def bind_tensors(self, tensors: Any) -> str:
        self._bound = tensors
        return self.source_slot_id

    def publish_version(self, *, version: WeightVersionRef) -> None:
        if self._bound is None:
            raise SettingsError("call bind_tensors before publish_version")
        self.stage_shard(version=version, tensors=self._bound).publish()

    def prepare_delta_base(self, *, hf_tensor_iter: _Buckets) -> None:
        """The first version is stored whole, so no rollout needs a seed. The stream may run collectives."""
        for _ in hf_tensor_iter:
            pass

    def stage_shard(
        self, *, version: WeightVersionRef, tensors: Any = None, hf_tensor_iter: _Buckets | None = None
    ) -> StagedWeightVersionShard:
        """Rollouts pull only when they are told to, so the version can be on offer from now on."""
        if (tensors is None) == (hf_tensor_iter is None):
            raise SettingsError("give either tensors or hf_tensor_iter")
        trainer, started = self._trainer, time.monotonic()
        weights = _of_engine(tensors) if hf_tensor_iter is None else _of_buckets(hf_tensor_iter)
        trainer.publish(version.version_id, weights, base=trainer.version if trainer.settings.refit_store else None)
        self._metrics = {"stage_delta_time" if hf_tensor_iter else "trainer_refit_e2e_s": time.monotonic() - started}
        return StagedWeightVersionShard(self._wait_for_the_store)

    def _wait_for_the_store(self) -> None:
        if self._trainer.settings.refit_store:
            started = time.monotonic()
            self._trainer.wait()
            self._metrics["publish_object_storage_time"] = time.monotonic() - started

    def release_version(self, *, version: WeightVersionRef) -> None:
        """The trainer's own tensors were never in use, and the next version takes this one's memory."""

    def pop_metrics(self) -> dict[str, int | float]:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def close(self) -> None:
        self._trainer.close()


def _of_buckets(buckets: _Buckets) -> Iterator[tuple[str, Slice]]:
    """Each rank is given other tensors."""
    return ((name, Slice(t, [0] * t.ndim, t.shape)) for bucket in buckets for name, t in bucket)


def _of_engine(tensors: Mapping[str, Any] | Iterable[MegatronTensorSpec]) -> Iterator[tuple[str, Any]]:
    if not isinstance(tensors, Mapping):
        return (pair for spec in tensors for pair in spec.slices())
    # Callers pass master weights, and count on bfloat16 being sent. Vectors, scales and routers need their precision.
    return ((name, t.bfloat16() if _is_master_matrix(name, t) else t) for name, t in tensors.items())


def _is_master_matrix(name: str, tensor: object) -> bool:
    is_matrix = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float32 and tensor.ndim > 1
    return is_matrix and not re.search(r"scale|router|\.gate\.", name)
