"""What vLLM runs in each of its processes. It stays light: most of them never load a model."""

import contextlib
import logging
import os

from modelexpress.engines.logs import apply_log_level
from modelexpress.settings import OLDER_NAMES, Settings

_RAY_LIST = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def register() -> None:
    # An RL framework may pin a release that is older than our load format, and needs none.
    with contextlib.suppress(ImportError):
        from vllm.model_executor.model_loader import ModelExpressModelLoader, register_model_loader

        register_model_loader("mx")(ModelExpressModelLoader)
    _pass_settings_through_ray()
    # Only a worker with a registry can be refitted.
    if any(os.environ.get(name) for name in ("MX_RUN", "MX_SERVER_ADDRESS", OLDER_NAMES["server_address"])):
        _keep_version_label()


def _keep_version_label() -> None:
    from vllm.v1.engine.core import EngineCore

    if hasattr(EngineCore, "set_weight_version"):
        from modelexpress.engines.lifecycle import install
        from modelexpress.engines.vllm.refit.version_label import ENGINE_HOOKS

        install(EngineCore, ENGINE_HOOKS)


def _pass_settings_through_ray() -> None:
    """Ray's workers get only the variables that vLLM lists. The advertised host differs on each node.
    The list is part of vLLM's compile key, so it is the same whichever of the settings are set."""
    names = {f"MX_{field.upper()}" for field in Settings.model_fields} | set(OLDER_NAMES.values())
    ours = names - {"MX_WORKER_HOST"}
    if ours & os.environ.keys():
        os.environ[_RAY_LIST] = ",".join(sorted(ours | set(filter(None, os.environ.get(_RAY_LIST, "").split(",")))))


def configure_vllm_logging() -> None:
    """Sends our log through vLLM's handlers, unless the application has given it handlers of its own."""
    ours, theirs = logging.getLogger("modelexpress"), logging.getLogger("vllm")
    if not ours.handlers and theirs.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), theirs.propagate
    apply_log_level()
