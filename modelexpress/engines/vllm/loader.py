"""The class that vLLM builds for `--load-format modelexpress`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader import BaseModelLoader, ModelExpressModelLoader

from modelexpress.engines.process import process
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.caches import describe
from modelexpress.engines.vllm.hooks import install_hooks
from modelexpress.engines.vllm.identity.derive import is_draft, takes_refits
from modelexpress.engines.vllm.identity.facts import expert_layers
from modelexpress.engines.vllm.load.adapter import VllmAdapter
from modelexpress.engines.vllm.load.storage import Storage, apply_model_uri
from modelexpress.engines.vllm.plugin import configure_vllm_logging
from modelexpress.engines.vllm.refit.join import trainer_as_storage
from modelexpress.engines.vllm.refit.versions import Versions
from modelexpress.files.small import share_in_background
from modelexpress.load.steps import fill
from modelexpress.settings import Settings, StorageSettings

__all__ = ["MxModelLoader"]


class MxModelLoader(BaseModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any, **settings: str) -> None:
        super().__init__(load_config)
        configure_vllm_logging()
        self._settings = StorageSettings(**settings)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        apply_model_uri(vllm_config, model_config, self._settings)
        trainer = (
            None if is_draft(vllm_config, model_config) else trainer_as_storage(vllm_config, prefix, self._settings)
        )
        storage = trainer or Storage(self.load_config, model_config, self._settings, vllm_config)
        if not is_draft(vllm_config, model_config):
            process.caches.install(Settings, lambda: describe(vllm_config, storage.model_name))
        adapter = VllmAdapter(vllm_config, model_config, prefix, storage)
        versions = Versions(vllm_config, prefix, adapter) if takes_refits(vllm_config, model_config) else None
        load = fill(adapter)
        load.finish()
        if versions:
            versions.note_loaded(load.share)
        model = adapter.finish()
        if versions:
            versions.attach(model)
        if adapter.moves_experts:
            process.follow_experts(model, load.share, expert_layers, adapter.gather)
        if load.share:
            process.watch(model, adapter.worker, load.share, lambda: install_hooks(vllm_config))
        if load.share and adapter.is_leader:
            share_in_background(adapter.worker, storage.location, storage.commit, storage.hub_cache)
        if not is_draft(vllm_config, model_config):
            process.caches.wait_if_another_compiles(adapter)
        return model.eval()

    def download_model(self, model_config: Any) -> None:
        apply_model_uri(None, model_config, self._settings)
        self._storage_loader(model_config).download_model(model_config)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        process.withdraw()
        self._storage_loader(model_config).load_weights(model, model_config)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self._storage_loader(model_config).get_all_weights(model_config, model)

    def on_sleep(self, level: int) -> None:
        process.sleep()

    def on_wake_up(self, tags: list[str] | None) -> None:
        process.wake_up(tags)

    def _storage_loader(self, model_config: Any) -> Any:
        return Storage(self.load_config, model_config, self._settings).loader()


def _forward_get_all_weights(wrapper: Any, model_config: Any, model: nn.Module) -> Any:
    return private.WRAPPED_LOADER.of(wrapper).get_all_weights(model_config, model)


# vLLM's wrapper around this class does not forward the call, and reloading from disk needs it.
ModelExpressModelLoader.get_all_weights = _forward_get_all_weights
