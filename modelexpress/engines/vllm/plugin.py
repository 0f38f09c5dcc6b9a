"""What vLLM runs in each of its processes. It stays light: most of them never load a model."""

import contextlib
import logging
import os
from typing import Any

from modelexpress.engines.logs import apply_log_level
from modelexpress.errors import SettingsError
from modelexpress.settings import OLDER_NAMES, Settings

_RAY_LIST = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def register() -> None:
    # An RL framework may pin a release that is older than our load format, and needs none.
    with contextlib.suppress(ImportError):
        from vllm.model_executor.model_loader import ModelExpressModelLoader, register_model_loader

        register_model_loader("mx")(ModelExpressModelLoader)
    _pass_settings_through_ray()
    if os.environ.get("MX_RUN", "").strip():
        _report_joined_version()


def _report_joined_version() -> None:
    """An engine's version is only ever set from outside. This method is the first to run after its workers load."""
    from vllm.v1.engine.core import EngineCore

    from modelexpress.engines.lifecycle import install

    def report(arguments: dict[str, Any]) -> None:
        from modelexpress.engines.vllm.join import joined_version

        core = arguments["self"]
        if not all(versions := core.collective_rpc(joined_version)):
            raise SettingsError("MX_RUN needs --load-format modelexpress, and must be set for every worker")
        core.set_weight_version(versions[0])

    install(EngineCore, {"_initialize_kv_caches": (report, None)})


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
