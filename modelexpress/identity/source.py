"""The source identity and its hash."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, NoReturn

from modelexpress.errors import IdentityError

# Changes only when the meaning of an identity does, so that upgrading the package does not split a fleet.
IDENTITY_VERSION = "1"

_HASHED_WHEN_SET = (
    "backend_framework_version",
    "torch_version",
    "cuda_version",
    "triton_version",
    "gpu_arch",
    "compile_config_digest",
)
_LONGEST_READABLE = 64

# Source types of our own, far above those of proto/p2p.proto.
SMALL_FILES, MODEL_CODE = 100, 101


class Framework(IntEnum):
    UNKNOWN = 0
    VLLM = 1
    SGLANG = 2
    TRT_LLM = 3


class _FrozenDict(dict[str, str]):
    """Unlike a mapping proxy, this can be hashed, copied, pickled and written as JSON."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a SourceIdentity is frozen; make another with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


@dataclass(frozen=True, kw_only=True)
class SourceIdentity:
    """Workers with equal identities hold the same bytes at equal ranks.

    The hash ignores case, as upstream's does, so a target also compares the source's identity itself. A size of 0
    means "not stated", as it does on the wire.
    """

    mx_version: str = IDENTITY_VERSION
    mx_source_type: int = 0
    model_name: str
    backend_framework: int = 0
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    expert_parallel_size: int = 1
    dtype: str = ""
    quantization: str = ""
    extra_parameters: Mapping[str, str] = field(default_factory=dict)
    revision: str = ""
    backend_framework_version: str = ""
    torch_version: str = ""
    cuda_version: str = ""
    triton_version: str = ""
    gpu_arch: str = ""
    compile_config_digest: str = ""

    def __post_init__(self) -> None:
        for name, kind in FIELD_TYPES.items():
            value = getattr(self, name)
            if kind is str and not isinstance(value, str):
                raise IdentityError(f"{name} must be a string, not {value!r}")
            if kind is int and not is_index(value):
                raise IdentityError(f"{name} must be a whole number from 0 to 2**31 - 1, not {value!r}")
        if not self.model_name:
            raise IdentityError("model_name must not be empty")
        extras = self.extra_parameters
        if not isinstance(extras, Mapping) or not all(isinstance(s, str) for s in (*extras, *extras.values())):
            raise IdentityError(f"extra_parameters must map strings to strings, not {extras!r}")
        object.__setattr__(self, "extra_parameters", _FrozenDict(sorted(extras.items())))

    def to_dict(self) -> dict[str, Any]:
        """The wire's fields, less the optional ones that are unset."""
        values = {name: getattr(self, name) for name in FIELD_TYPES}
        values["extra_parameters"] = dict(self.extra_parameters)
        return {name: value for name, value in values.items() if value or name not in _HASHED_WHEN_SET}

    @property
    def mx_source_id(self) -> str:
        canonical = {name: v.lower() if isinstance(v, str) else v for name, v in self.to_dict().items()}
        extras = canonical["extra_parameters"] = {}
        for key, value in self.extra_parameters.items():
            extras.setdefault(key.lower(), value.lower())
        return short_digest(json.dumps(canonical, sort_keys=True, separators=(",", ":"), ensure_ascii=False))


FIELD_TYPES = {spec.name: spec.type for spec in fields(SourceIdentity)}


def is_index(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 2**31


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def exact(text: str) -> str:
    """A readable form of `text` that stays distinct after the hash has dropped its case."""
    if len(text) > _LONGEST_READABLE:
        return f"{text[:24]}...#{short_digest(text)}"
    return text if text == text.lower() else f"{text}#{short_digest(text)}"
