"""Start an inference replica from a running peer's memory instead of from storage."""

from importlib import import_module
from typing import TYPE_CHECKING

from modelexpress.errors import LoadError, ModelExpressError, RefitError
from modelexpress.identity.source import SourceIdentity

if TYPE_CHECKING:
    from modelexpress.engines.sglang.refit.driver import update_sglang
    from modelexpress.engines.vllm.plugin import configure_vllm_logging
    from modelexpress.engines.vllm.refit.driver import update_vllm
    from modelexpress.load.peer import Peer
    from modelexpress.load.report import LoadReport
    from modelexpress.planning.launchers import plan
    from modelexpress.planning.layout import Plan
    from modelexpress.refit.slices import Slice
    from modelexpress.refit.trainer.trainer import Trainer
    from modelexpress.registry.client.connection import MxClient
    from modelexpress.settings import Settings

__all__ = [
    "LoadError",
    "LoadReport",
    "ModelExpressError",
    "MxClient",
    "Peer",
    "Plan",
    "RefitError",
    "Settings",
    "Slice",
    "SourceIdentity",
    "Trainer",
    "configure_vllm_logging",
    "plan",
    "update_sglang",
    "update_vllm",
]

# Imported on first use, so that the registry and the commands start without torch.
_LAZY = {
    "LoadReport": "load.report",
    "MxClient": "registry.client.connection",
    "Peer": "load.peer",
    "Plan": "planning.layout",
    "Settings": "settings",
    "Slice": "refit.slices",
    "Trainer": "refit.trainer.trainer",
    "configure_vllm_logging": "engines.vllm.plugin",
    "plan": "planning.launchers",
    "update_sglang": "engines.sglang.refit.driver",
    "update_vllm": "engines.vllm.refit.driver",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        remedy = f'modelexpress.{name} needs {error.name}. Install the extra: pip install ".[nixl]"'
        raise ModuleNotFoundError(remedy, name=error.name) from None
