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

from modelexpress.engines.identity.checkpoint import Checkpoint
from modelexpress.engines.sglang import private
from modelexpress.errors import SettingsError
from modelexpress.identity.checkpoint.revision import model_name
from modelexpress.settings import StorageSettings

# The others build the model themselves, and SGLang hands us one that is already built.
_FORMATS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "npcache", "runai_streamer")


class Storage(Checkpoint):
    def __init__(self, load_config: Any, model_config: Any, device_config: Any) -> None:
        self._load_config, self._model_config, self._device_config = load_config, model_config, device_config
        settings, given = StorageSettings(), _given_location(model_config)
        # A draft model may be a checkpoint of its own, which MX_MODEL_URI and MX_MODEL_REVISION do not describe.
        is_main = not model_config.is_draft_model or get_model().model_path == given
        location = (is_main and settings.model_uri) or given
        is_streamed = location != model_config.model_path
        super().__init__(
            model_name(given),
            location,
            override=settings.model_revision if is_main else "",
            format=settings.storage_format or ("runai_streamer" if is_streamed else "auto"),
            hub_cache=load_config.download_dir,
            commit="" if is_streamed else _commit(location, model_config.revision),
        )
        if self.format not in (allowed := _FORMATS[-1:] if is_streamed else _FORMATS):
            raise SettingsError(f"MX_STORAGE_FORMAT={self.format} cannot read {location}: use one of {allowed}")

    def other_checkpoints(self, model: Any) -> dict[str, str]:
        return self.other_revisions(model, self._model_config.model_path, _commit)

    def read_into(self, model: nn.Module, reason: str) -> None:
        if not self.has_weight_files():
            raise self.no_weight_files(reason)
        load_config, model_config = copy.copy(self._load_config), copy.copy(self._model_config)
        is_mistral = self.format == "auto" and self._is_mistral()
        load_config.load_format = LoadFormat("mistral" if is_mistral else self.format)
        # SGLang does not pin a branch, which could move between the identity and this read.
        model_config.revision = self.commit or model_config.revision
        device = torch.device(self._device_config.device)
        if self.format == "runai_streamer":
            loader = RunaiModelStreamerLoader(load_config)
            loader.target_device_str = f"cuda:{self._device_config.gpu_id}" if device.type == "cuda" else "cpu"
            model_config.model_weights = self.location
        else:
            loader = DefaultModelLoader(load_config)
        with set_default_torch_dtype(model_config.dtype):
            weights = private.READ_CHECKPOINT.of(loader)(model_config, model)
            DefaultModelLoader.load_weights_and_postprocess(model, weights, device)

    def _is_mistral(self) -> bool:
        """SGLang looks for Mistral's own format only when its load format is auto."""
        if self._model_config.is_draft_model and hasattr(model_path_hook, "is_mistral_native_checkpoint"):  # From 1.0.
            return bool(model_path_hook.is_mistral_native_checkpoint(self.location, self._model_config.revision))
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
