"""The storage load: which of vLLM's own loaders reads the checkpoint, and from where."""

import copy
import re
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader import get_model_loader
from vllm.transformers_utils.repo_utils import resolve_revision

from modelexpress.engines.vllm import private
from modelexpress.errors import IdentityError, LoadError, SettingsError
from modelexpress.identity.checkpoint import revision
from modelexpress.identity.checkpoint.objects import is_object_uri
from modelexpress.settings import StorageSettings

_OURS = ("modelexpress", "mx")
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


class Storage:
    def __init__(self, load_config: Any, model_config: Any, settings: StorageSettings, config: Any = None) -> None:
        self._load_config = load_config
        self._model_config = model_config
        self._override = settings.model_revision if _is_main_checkpoint(config, model_config) else ""
        streamed = model_config.model_weights
        self.location: str = streamed or model_config.model
        self.format = settings.storage_format or ("runai_streamer" if streamed else "auto")
        formats = sorted(private.LOADERS_BY_FORMAT.imported().keys() - _OURS)
        if self.format not in formats:
            raise SettingsError(f"MX_STORAGE_FORMAT={self.format} is invalid: name one of {', '.join(formats)}")
        if streamed and self.format not in _STREAMERS:
            raise SettingsError(
                f"MX_STORAGE_FORMAT={self.format} would not read {streamed}. Unset it, or use one of {_STREAMERS}."
            )

    def loader(self) -> Any:
        load_config = copy.copy(self._load_config)
        load_config.load_format = self.format
        return get_model_loader(load_config)

    @property
    def model_name(self) -> str:
        # For a model in an object store, vLLM's `model` is a cache folder with a made-up name.
        model = self._model_config.model
        cached = is_object_uri(self.location) and "/model_streamer/" in model
        return revision.model_name(self.location if cached else model)

    @property
    def file_choice(self) -> dict[str, object]:
        """A checkpoint may hold several sets of weights. These settings pick one."""
        patterns = self._load_config.ignore_patterns
        choice: dict[str, object] = {} if self.format == "auto" else {"storage_format": self.format}
        return (
            choice if patterns == type(self._load_config)().ignore_patterns else {**choice, "ignore_patterns": patterns}
        )

    def revision(self) -> str:
        if self.format == "dummy":
            raise IdentityError("dummy weights are never shared")
        if self.format not in _READ_THE_MODEL_PATH and not self._override:
            raise IdentityError(f"we cannot tell what the {self.format} loader reads. Set MX_MODEL_REVISION.")
        pinned = self._model_config.revision if self.location == self._model_config.model else None
        return self._revision_of(self.location, _commit(pinned))

    def _revision_of(self, location: str, commit: str) -> str:
        cache = self._load_config.download_dir
        return revision.revision_of(location, override=self._override, commit=commit, hub_cache=cache)

    def other_checkpoints(self, model: Any) -> dict[str, str]:
        """Some models, such as Ultravox, also read checkpoints that only the built model names."""
        facts = {}
        for source in model.secondary_weights if hasattr(model, "secondary_weights") and not self._override else ():
            if (location := source.model_or_path) != self._model_config.model:
                commit = _commit(resolve_revision(location, source.revision))
                facts[f"the checkpoint for {source.prefix or location}"] = self._revision_of(location, commit)
        return facts

    def has_weight_files(self) -> bool:
        return self.format == "dummy" or not revision.has_only_a_seal(self.location)

    def require_weight_files(self, reason: str) -> None:
        if self.has_weight_files():
            return
        message = f"{self.location} has a seal but no weight files, and peers could not supply them: {reason}."
        if need := self._need_for_headers():
            message += (
                f" vLLM reads the weight files' headers to {need}, so without the files it may configure"
                " another model than its peers hold."
            )
        raise LoadError(f"{message} Start a source from the full checkpoint first, or put the weight files here.")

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
    def file_choice(self) -> dict[str, object]:
        return {}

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
