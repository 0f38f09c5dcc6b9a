"""What a model's config.json says about how it can be divided."""

import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os.path import dirname, expanduser, isdir, isfile, join
from pathlib import Path
from typing import Any

from modelexpress.errors import SettingsError
from modelexpress.planning.options import whole_number

_EXPERTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
_LANGUAGE_MODEL = ("thinker_config", "text_config", "llm_config", "language_config")
_HUB_SECONDS = 5


@dataclass(frozen=True)
class Model:
    name: str
    unknown: str = ""  # Why the rest cannot be told, if so.
    experts: int = 0
    expert_groups: int = 1
    heads: int = 0
    is_local: bool = False
    folder: str = ""  # Where its config.json is.
    config: Mapping[str, Any] = field(default_factory=dict)  # Of the language model.
    quantization: object = None

    def unless(self, misfit: str) -> "Model":
        """A Hub model that does not fit is only set aside, so that the network never decides whether a plan fails."""
        if misfit and self.is_local:
            raise SettingsError(misfit)
        return Model(self.name, f"the engine would not start: {misfit}") if misfit else self


def read_model(name: str, revision: str, overrides: Mapping[str, Any]) -> Model:
    folder = expanduser(name)
    if not name:
        return Model(name, "no model was named")
    if is_local := isdir(folder):
        path = join(folder, "config.json")
        if not isfile(path):
            return Model(name, f"{name} has no config.json")
    elif not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return Model(name, f"{name} is neither a folder on this host nor a Hub id")
    elif not (path := _from_hub(name, revision)):
        return Model(name, f"{name} is not a folder, and huggingface_hub is missing or could not get its config.json")
    try:
        config = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(config, dict) or not config:
        raise SettingsError(f"{path} must hold a JSON object that describes the model")
    language = _language_model(config) | _language_model(overrides)
    quantization = language.get("quantization_config") or config.get("quantization_config")
    model = _describe(name, language, path, is_local)
    return replace(model, folder=dirname(path), config=language, quantization=quantization)


def _from_hub(name: str, revision: str) -> str:
    try:
        import huggingface_hub
    except ImportError:
        return ""
    found = [huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision or None)]

    def download() -> None:
        try:
            found.append(huggingface_hub.hf_hub_download(name, "config.json", revision=revision or None))
        except Exception:  # noqa: BLE001
            return  # Its errors have no common base, and differ with its HTTP library.

    # With no network, the library retries for much longer than a plan is worth.
    thread = threading.Thread(target=download, daemon=True)
    thread.start()
    thread.join(_HUB_SECONDS)
    return found[-1] if isinstance(found[-1], str) else ""


def _language_model(config: Mapping[str, Any]) -> dict[str, Any]:
    for key in _LANGUAGE_MODEL:
        if isinstance(config.get(key), dict):
            config = config[key]
    return dict(config)


def _describe(name: str, config: dict[str, Any], path: str, is_local: bool) -> Model:
    def count(section: object, *keys: str) -> int:
        for key in keys:
            if isinstance(section, dict) and (value := section.get(key)):
                # Some models give one number for each modality or layer.
                return whole_number(f"{key} in {path}", value[0] if isinstance(value, list) else value, least=0)
        return 0

    blocks = config.get("block_configs")
    sections = [config, config.get("ffn_config"), *(blocks if isinstance(blocks, list) else [])]
    experts = max(count(section, *_EXPERTS) for section in sections)
    if not experts and not config.keys() & _EXPERTS and "moe" in str(config.get("model_type")):
        return Model(name, f"{path} does not say how many experts there are")
    return Model(name, "", experts, count(config, "n_group") or 1, count(config, "num_attention_heads"), is_local)
