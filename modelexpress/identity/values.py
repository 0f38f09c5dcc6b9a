"""Turns an engine's setting into text that is the same in every process."""

import dataclasses
import enum
import json
from collections.abc import Mapping
from pathlib import PurePath

from modelexpress.errors import IdentityError
from modelexpress.identity.source import exact, short_digest

# Where a config came from, which says nothing about what it builds.
_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")


def setting_text(name: str, value: object) -> str:
    plain = _plain(name, value)
    return exact(plain if isinstance(plain, str) else json.dumps(plain, sort_keys=True, separators=(",", ":")))


def config_digest(hf_config: Mapping[str, object]) -> str:
    return short_digest(setting_text("hf_config", _without_provenance(hf_config)))


def _without_provenance(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: _without_provenance(item) for key, item in value.items() if key not in _PROVENANCE}


def _plain(name: str, value: object) -> object:
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(name, item) for item in value), key=repr)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(name, getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, PurePath) or type(value).__name__ in ("dtype", "ScalarType"):
        return str(value)
    for method in ("to_dict", "model_dump"):
        if hasattr(value, method):
            return _plain(name, getattr(value, method)())
    # Its repr might hold an address, or might hide what differs.
    raise IdentityError(f"{name} holds a {type(value).__name__}, which cannot be compared between processes")
