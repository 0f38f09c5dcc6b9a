"""The trainer's interface of NVIDIA's package, on our `Trainer`. docs/migrating.md says what differs.

It may use all of `modelexpress`, which never imports it.
"""

from modelexpress_rl.control import ModelExpressControlClient, WeightVersion
from modelexpress_rl.train import ModelExpressTrainerClient, ModelExpressTrainerConfig
from modelexpress_rl.values import (
    FSDPTrainerContext,
    MegatronTrainerContext,
    ObjectStorageConfig,
    ObjectStorageSource,
    ObjectStorageType,
    TrainerEngineContext,
    TrainerStagingMode,
    WeightPayloadFormat,
    WeightVersionRef,
    WeightVersionState,
)

__all__ = [
    "FSDPTrainerContext",
    "MegatronTrainerContext",
    "ModelExpressControlClient",
    "ModelExpressTrainerClient",
    "ModelExpressTrainerConfig",
    "ObjectStorageConfig",
    "ObjectStorageSource",
    "ObjectStorageType",
    "TrainerEngineContext",
    "TrainerStagingMode",
    "WeightPayloadFormat",
    "WeightVersion",
    "WeightVersionRef",
    "WeightVersionState",
]
