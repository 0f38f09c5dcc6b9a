"""The class that SGLang builds for `--remote-instance-weight-loader-backend modelexpress`."""

from typing import Any

from torch import nn

from modelexpress.engines.logs import apply_log_level
from modelexpress.engines.process import process
from modelexpress.engines.sglang.hooks import install_hooks
from modelexpress.errors import SettingsError
from modelexpress.load.steps import fill
from modelexpress.settings import StorageSettings

__all__ = ["MxModelLoader"]


class MxModelLoader:
    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config
        StorageSettings().refuse_run("SGLang")
        apply_log_level()

    def load_model(self, *, model: nn.Module, model_config: Any, device_config: Any) -> nn.Module:
        """`model` is built but empty. After a failed pull, another is returned in its place."""
        try:
            from modelexpress.engines.sglang.adapter import SglangAdapter, settings_of
            from modelexpress.engines.sglang.facts import expert_layers
            from modelexpress.engines.sglang.refit.rank import take_refits
        except ImportError as error:
            raise SettingsError(f"this release of SGLang is not supported ({error}). Use 1.0 or 0.5.23.") from None
        adapter = SglangAdapter(self.load_config, model, model_config, device_config)
        adapter.install_caches()
        load = fill(adapter)
        load.finish()
        if adapter.moves_experts:
            process.follow_experts(adapter.model, load.share, expert_layers, adapter.gather)
        if load.share:
            process.watch(adapter.model, adapter.worker, load.share, install_hooks)
        take_refits(lambda: settings_of(self.load_config))
        adapter.after_loading(is_shared=load.share is not None)
        return adapter.model.eval()
