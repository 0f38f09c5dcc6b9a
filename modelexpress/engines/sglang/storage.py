"""The storage load: which of SGLang's own loaders reads the checkpoint, and from where."""

import copy
import os
from typing import Any

import huggingface_hub
import torch
from sglang.srt.arg_groups import model_path_hook
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.model_loader.loader import DefaultModelLoader, RunaiModelStreamerLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_model, get_server_args
from torch import nn

from modelexpress.engines.sglang import private
from modelexpress.errors import LoadError, SettingsError
from modelexpress.identity.checkpoint import revision
from modelexpress.settings import StorageSettings

# The others build the model themselves, and SGLang hands us one that is already built.
_FORMATS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "npcache", "runai_streamer")


class Storage:
    def __init__(self, load_config: Any, model_config: Any, device_config: Any) -> None:
        settings = StorageSettings()
        # A draft model may be a checkpoint of its own, which these two settings do not describe.
        is_main = not model_config.is_draft_model or get_model().model_path == _given_location(model_config)
        self._override = settings.model_revision if is_main else ""
        self._location = (is_main and settings.model_uri) or _given_location(model_config)
        is_streamed = self._location != model_config.model_path
        self._format = settings.storage_format or ("runai_streamer" if is_streamed else "auto")
        if self._format not in (allowed := _FORMATS[-1:] if is_streamed else _FORMATS):
            raise SettingsError(f"MX_STORAGE_FORMAT={self._format} cannot read {self._location}: use one of {allowed}")
        self.model_name = revision.model_name(_given_location(model_config))
        self._load_config, self._model_config, self._device_config = load_config, model_config, device_config
        self._commit = "" if is_streamed else _commit(model_config.model_path, model_config.revision)

    @property
    def file_choice(self) -> dict[str, object]:
        return {} if self._format == "auto" else {"storage_format": self._format}

    def revision(self) -> str:
        return self._revision_of(self._location, self._commit)

    def _revision_of(self, location: str, commit: str) -> str:
        cache = self._load_config.download_dir
        return revision.revision_of(location, override=self._override, commit=commit, hub_cache=cache)

    def other_checkpoints(self, model: Any) -> dict[str, str]:
        """Some models also read checkpoints that only the built model names."""
        sources = model.secondary_weights if hasattr(model, "secondary_weights") and not self._override else ()
        return {
            f"the checkpoint for {source.prefix or source.model_or_path}": self._revision_of(
                source.model_or_path, _commit(source.model_or_path, source.revision)
            )
            for source in sources
            if source.model_or_path != self._model_config.model_path
        }

    def has_weight_files(self) -> bool:
        return not revision.has_only_a_seal(self._location)

    def read_into(self, model: nn.Module, reason: str) -> None:
        if not self.has_weight_files():
            raise LoadError(
                f"{self._location} has a seal but no weight files, and peers could not supply them: {reason}. "
                "Start a source from the full checkpoint first, or put the weight files here."
            )
        load_config, model_config = copy.copy(self._load_config), copy.copy(self._model_config)
        is_mistral = self._format == "auto" and self._is_mistral()
        load_config.load_format = LoadFormat("mistral" if is_mistral else self._format)
        # SGLang does not pin a branch, which could move between the identity and this read.
        model_config.revision = self._commit or model_config.revision
        device = torch.device(self._device_config.device)
        if self._format == "runai_streamer":
            loader = RunaiModelStreamerLoader(load_config)
            loader.target_device_str = f"cuda:{self._device_config.gpu_id}" if device.type == "cuda" else "cpu"
            model_config.model_weights = self._location
        else:
            loader = DefaultModelLoader(load_config)
        with set_default_torch_dtype(model_config.dtype):
            weights = private.READ_CHECKPOINT.of(loader)(model_config, model)
            DefaultModelLoader.load_weights_and_postprocess(model, weights, device)

    def _is_mistral(self) -> bool:
        """SGLang looks for Mistral's own format only when its load format is auto."""
        if self._model_config.is_draft_model and hasattr(model_path_hook, "is_mistral_native_checkpoint"):  # From 1.0.
            return bool(model_path_hook.is_mistral_native_checkpoint(self._location, self._model_config.revision))
        return bool(model_path_hook.is_mistral_native_format(get_server_args()))


def _given_location(model_config: Any) -> str:
    """For a model in an object store, `model_path` is a cache folder, and only then does `model_weights` exist."""
    return str(model_config.model_weights if hasattr(model_config, "model_weights") else model_config.model_path)


def _commit(location: str, branch: str | None) -> str:
    """The Hub commit whose config SGLang has just read."""
    if os.path.exists(location) or os.environ.get("SGLANG_USE_MODELSCOPE", "").lower() in ("1", "true"):
        return ""
    try:
        cached = huggingface_hub.try_to_load_from_cache(location, "config.json", revision=branch)
    except ValueError:  # Not a Hub id.
        return ""
    return os.path.basename(os.path.dirname(cached)) if isinstance(cached, str) else ""
