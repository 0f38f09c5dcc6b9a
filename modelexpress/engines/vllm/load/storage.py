"""The storage load: which of vLLM's own loaders reads the checkpoint, and from where."""

import copy
import re
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader import BaseModelLoader, DummyModelLoader, get_model_loader
from vllm.transformers_utils.repo_utils import resolve_revision

from modelexpress.engines.identity.checkpoint import Checkpoint
from modelexpress.engines.vllm import private
from modelexpress.errors import IdentityError, SettingsError
from modelexpress.identity.checkpoint.objects import is_object_uri
from modelexpress.identity.checkpoint.revision import model_name
from modelexpress.settings import StorageSettings
from modelexpress.settings.fields import OUR_FORMATS

_STREAMERS = ("runai_streamer", "runai_streamer_sharded")
# Other loaders take their location from their own options, so the model's path says nothing about it.
_READ_THE_MODEL_PATH = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "npcache", "sharded_state"),
    *_STREAMERS,
)


def apply_model_uri(config: Any, model_config: Any, settings: StorageSettings) -> None:
    """Puts MX_MODEL_URI where vLLM keeps an object-store location. vLLM clears that to reload from elsewhere."""
    if settings.model_uri and _is_main_checkpoint(config, model_config):
        model_config.model_weights = settings.model_uri


def _is_main_checkpoint(config: Any, model_config: Any) -> bool:
    """A draft model may be a checkpoint of its own, which MX_MODEL_URI and MX_MODEL_REVISION do not describe."""
    if config is None:
        return True
    speculative = config.speculative_config
    main = config.model_config if speculative is None else speculative.target_model_config
    return bool(model_config.model == main.model)


class PlaceholderLoader(DummyModelLoader):  # type: ignore[misc]
    """vLLM's own, which our plugin does not lead back to us."""

    load_model = BaseModelLoader.load_model


class Storage(Checkpoint):
    def __init__(self, load_config: Any, model_config: Any, settings: StorageSettings, config: Any = None) -> None:
        self._load_config, self._model_config = load_config, model_config
        path, streamed = model_config.model, model_config.model_weights
        location = streamed or path
        # For a model in an object store, vLLM's `model` is a cache folder with a made-up name.
        is_cached = is_object_uri(location) and "/model_streamer/" in path
        super().__init__(
            model_name(location if is_cached else path),
            location,
            override=settings.model_revision if _is_main_checkpoint(config, model_config) else "",
            format=settings.storage_format or ("runai_streamer" if streamed else "auto"),
            hub_cache=load_config.download_dir,
            commit=_commit(model_config.revision) if location == path else "",
        )
        formats = sorted(private.LOADERS_BY_FORMAT.imported().keys() - OUR_FORMATS)
        if self.format not in formats:
            raise SettingsError(f"MX_STORAGE_FORMAT={self.format} is invalid: name one of {', '.join(formats)}")
        if streamed and self.format not in _STREAMERS:
            raise SettingsError(
                f"MX_STORAGE_FORMAT={self.format} would not read {streamed}. Unset it, or use one of {_STREAMERS}."
            )

    def loader(self) -> Any:
        load_config = copy.copy(self._load_config)
        load_config.load_format = self.format
        return PlaceholderLoader(load_config) if self.format == "dummy" else get_model_loader(load_config)

    @property
    def choices(self) -> dict[str, object]:
        patterns = self._load_config.ignore_patterns
        is_default = patterns == type(self._load_config)().ignore_patterns
        return super().choices | ({} if is_default else {"ignore_patterns": patterns})

    def revision(self) -> str:
        if self.format == "dummy":
            raise IdentityError("dummy weights are never shared")
        if self.format not in _READ_THE_MODEL_PATH and not self.override:
            raise IdentityError(f"we cannot tell what the {self.format} loader reads. Set MX_MODEL_REVISION.")
        return super().revision()

    def other_checkpoints(self, model: Any) -> dict[str, str]:
        return self.other_revisions(model, self._model_config.model, lambda *source: _commit(resolve_revision(*source)))

    @property
    def is_a_checkpoint(self) -> bool:
        return self.format != "dummy"

    def has_weight_files(self) -> bool:
        return self.format == "dummy" or super().has_weight_files()

    def require_weight_files(self, reason: str) -> None:
        if not self.has_weight_files():
            need = self._need_for_headers()
            detail = (
                f" vLLM reads the weight files' headers to {need}, so without the files it may configure"
                " another model than its peers hold."
            )
            raise self.no_weight_files(reason, need and detail)

    def _need_for_headers(self) -> str:
        model_config = self._model_config
        if re.search("gptq|awq", model_config.quantization or ""):
            return "learn which layers are quantised"
        stated = model_config.hf_config.to_dict()
        if stated.get("tie_word_embeddings"):
            return "learn whether the head is really tied"
        return "" if _states_dtype(self.location) else "learn the dtype"


class AtVersion(Storage):
    """Names weights that came from a trainer, and so owe nothing to the checkpoint's files."""

    def __init__(self, config: Any, settings: StorageSettings, version: str) -> None:
        super().__init__(config.load_config, config.model_config, settings, config)
        self._version = version

    @property
    def choices(self) -> dict[str, object]:
        return {}

    @property
    def is_a_checkpoint(self) -> bool:
        return False

    def revision(self) -> str:
        return self._version

    def has_weight_files(self) -> bool:
        return True


def _commit(pinned: Any) -> str:
    """vLLM's revision equals the branch name, and carries the commit that it resolved to."""
    return str((pinned.resolved if hasattr(pinned, "resolved") else pinned) or "")


def _states_dtype(folder: str) -> bool:
    config = Path(folder, "config.json")
    return not config.is_file() or bool(re.search(r'"(torch_)?dtype"\s*:\s*"', config.read_text(errors="replace")))
