"""The plain values that callers pass. Their names and fields are fixed by NVIDIA's interface."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class WeightVersionState(str, Enum):
    STAGING = "STAGING"
    READY = "READY"
    RELEASING = "RELEASING"


class WeightPayloadFormat(str, Enum):
    UNSPECIFIED = "UNSPECIFIED"
    FULL_TENSOR = "FULL_TENSOR"
    XOR_DELTA = "XOR_DELTA"
    FULL_HF_CHECKPOINT = "FULL_HF_CHECKPOINT"


class TrainerStagingMode(str, Enum):
    UNSPECIFIED = "UNSPECIFIED"
    COPY_TO_DEVICE = "COPY_TO_DEVICE"
    COPY_TO_HOST = "COPY_TO_HOST"
    WRITE_TO_STORAGE = "WRITE_TO_STORAGE"
    IN_PLACE = "IN_PLACE"


class ObjectStorageType(str, Enum):
    S3 = "S3"
    AZURE = "AZURE"
    GCS = "GCS"


@dataclass(frozen=True)
class WeightVersionRef:
    version_id: str


@dataclass(frozen=True)
class ObjectStorageSource:
    storage_type: ObjectStorageType
    uri: str


@dataclass(frozen=True)
class ObjectStorageConfig:
    storage_type: ObjectStorageType
    uri_prefix: str
    initial_base_version_id: str
    seed_checkpoint_path: str | Path
    endpoint_url: str | None = None
    region_name: str | None = None


@dataclass(frozen=True)
class TrainerEngineContext:
    """It decides nothing here, since the tensors show what they are."""


class FSDPTrainerContext(TrainerEngineContext):
    """The tensors are a state dict."""


class MegatronTrainerContext(TrainerEngineContext):
    """The tensors are a list of MegatronTensorSpec."""
