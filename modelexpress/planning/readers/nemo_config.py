"""A NeMo-RL config: its file, the files that it inherits from, and its overrides."""

import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf import __version__ as omegaconf_version
from omegaconf.errors import OmegaConfBaseException

from modelexpress.errors import SettingsError
from modelexpress.planning.sources import read_yaml

# A name in capitals is an environment variable of the pasted command.
_OVERRIDE = re.compile(r"(?P<sign>\+{0,2}|~)(?P<key>[a-z_][\w.-]*)(=(?P<value>.*))?", re.DOTALL)
_RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}


class Config:
    """Values are resolved when they are asked for, so an unrelated one that cannot be resolved here does no harm."""

    def __init__(self, path: Path | None, words: Sequence[str]) -> None:
        _register_resolvers()
        self.overridden: list[str] = []
        self.notes: list[str] = []
        self._root = _load(path, "--config", ()) if path else OmegaConf.create()
        for match in filter(None, map(_OVERRIDE.fullmatch, words)):
            sign, key, value = match.group("sign", "key", "value")
            if sign != "~" and value is None:
                continue
            if path and not sign and not self._has(key):
                self.notes.append(f"{key} is not in the config. Check its spelling, or write +{key} to add it.")
            self._override(key, None if sign == "~" else _parse(value))

    def _has(self, key: str) -> bool:
        parent, _, leaf = key.rpartition(".")
        section = OmegaConf.select(self._root, parent, throw_on_resolution_failure=False)
        return leaf in list(section) if isinstance(section, DictConfig) else leaf.isdecimal()

    def _override(self, key: str, value: object) -> None:
        try:
            OmegaConf.update(self._root, key, value)
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise SettingsError(f"cannot override {key}: {_cause(error)}") from None
        self.overridden.append(key)

    def _select(self, key: str) -> object:
        return OmegaConf.select(self._root, key, throw_on_missing=True)

    def get(self, key: str) -> object:
        """None if it is absent or null."""
        try:
            self.keys(key.rpartition(".")[0])
            value = self._select(key)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except (OmegaConfBaseException, RecursionError) as error:
            raise _unresolved(key, error) from None

    def keys(self, key: str) -> list[str] | None:
        """A section's keys, or None if it is absent or null."""
        if "." in key and self.keys(key.rpartition(".")[0]) is None:
            return None
        try:
            section = self._select(key)
        except (OmegaConfBaseException, RecursionError) as error:
            raise _unresolved(key, error) from None
        if section is not None and not isinstance(section, DictConfig):
            raise SettingsError(f"{key} must hold `name: value` lines, not {section!r}")
        return None if section is None else list(map(str, section))


def _load(path: Path, label: str, children: tuple[Path, ...]) -> DictConfig:
    def parse(file: IO[bytes]) -> object:
        return OmegaConf.to_container(OmegaConf.load(file))

    try:
        own = read_yaml(path, label, parse)
        if path.resolve() in children:
            raise SettingsError(f"{path} inherits from itself. Remove it from {label}.")
        parents = own.pop("defaults", None) or []
        layers = [
            _load(path.parent / str(parent), f"`defaults` in {path}", (*children, path.resolve()))
            for parent in (parents if isinstance(parents, list) else [parents])
        ]
        merged = OmegaConf.create()
        for layer in layers:
            merged.merge_with(layer)
        for key, section in own.items():
            # A section with this marker replaces the inherited one instead of adding to it.
            if isinstance(section, dict) and section.pop("_override_", False) and key in list(merged):
                del merged[key]
        merged.merge_with(own)
    except (OmegaConfBaseException, TypeError) as error:
        raise SettingsError(f"cannot use {path}: {_cause(error)}") from None
    return merged


def _parse(value: str) -> object:
    # Hydra's {a:1} has no space after the colon, and YAML would read it as one key.
    text = re.sub(r"([{,]\s*\w+):", r"\1: ", value) if value.startswith("{") and "${" not in value else value
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        return parsed["value"]
    except (yaml.YAMLError, OmegaConfBaseException, ValueError):
        return value


def _register_resolvers() -> None:
    def on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        # Otherwise a quoted "2" times 2 is "22".
        return lambda a, b: function(*(yaml.safe_load(x) if isinstance(x, str) else x for x in (a, b)))

    # Each of these names is deprecated in the other release.
    register = OmegaConf.register_new_resolver if omegaconf_version.startswith("2.3.") else OmegaConf.register_resolver
    for name, function in _RESOLVERS.items():
        if not OmegaConf.has_resolver(name):
            register(name, on_numbers(function))


def _unresolved(key: str, error: Exception) -> SettingsError:
    return SettingsError(f"cannot resolve {key}: {_cause(error)}. Correct it, or override it with {key}=VALUE.")


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
