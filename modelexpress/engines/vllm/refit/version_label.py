"""Keeps the version that `/weight_info` reports true. vLLM itself only ever sets it from outside."""

from typing import Any

from modelexpress.engines.patching import Arguments, Hooks
from modelexpress.engines.refit.driver import INCOMPLETE
from modelexpress.engines.vllm import private
from modelexpress.errors import SettingsError
from modelexpress.settings import environment

# What vLLM reports for a checkpoint.
_CHECKPOINT = "default"


def _has_joined() -> bool:
    return "MX_RUN" in environment.variables()


def _follows_a_run(core: Any) -> bool:
    transfer = core.vllm_config.weight_transfer_config
    return _has_joined() or (transfer is not None and transfer.backend == "modelexpress")


def _report_joined(arguments: Arguments) -> None:
    if _has_joined():
        from modelexpress.engines.vllm.refit.join import joined_version

        core = arguments["self"]
        if not all(versions := core.collective_rpc(joined_version)):
            raise SettingsError("MX_RUN needs --load-format modelexpress, and must be set for every worker")
        core.set_weight_version(versions[0])


def _unname(core: Any) -> None:
    if _follows_a_run(core) and core.get_weight_version() != _CHECKPOINT:
        core.set_weight_version(INCOMPLETE)


def _before_call(arguments: Arguments) -> None:
    """A reload that names no weights is refused at a run's version, and so changes nothing."""
    given = {**dict(enumerate(arguments["args"] or ())), **(arguments["kwargs"] or {})}
    names_weights = any(given.get(key) is not None for key in (0, 1, "weights_iterator", "weights_path"))
    if arguments["method"] == "reset_weights" or (arguments["method"] == "reload_weights" and names_weights):
        _unname(arguments["self"])


def _after_call(arguments: Arguments) -> None:
    core = arguments["self"]
    if arguments["method"] == "reload_weights" and _follows_a_run(core) and core.get_weight_version() == INCOMPLETE:
        core.set_weight_version(_CHECKPOINT)


def _before_sleep(arguments: Arguments) -> None:
    """A deep sleep discards the weights."""
    if arguments["level"] >= 2:
        _unname(arguments["self"])


ENGINE_HOOKS: Hooks = {
    private.AFTER_WORKERS_LOAD.name: (_report_joined, None),
    "collective_rpc": (_before_call, _after_call),
    "sleep": (_before_sleep, None),
}
