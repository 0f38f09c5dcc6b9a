"""vLLM tells a loader about sleep only from 0.35, and never about most reloads, so its worker's methods are wrapped."""

import contextlib
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from modelexpress.engines.patching import Arguments, Hooks, install, surround
from modelexpress.engines.process import after_warm_up, before_sizing_caches, check, process, withdraw
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.identity.derive import takes_refits
from modelexpress.errors import RefitError


def _discard(arguments: Arguments) -> None:
    if "weights" in arguments["tags"]:
        process.sleep()


def _before_reload(arguments: Arguments) -> None:
    # Before 0.35, the method takes *args and **kwargs.
    given = {**arguments, **arguments.get("kwargs", {})}
    given |= zip(("weights_iterator", "weights_path"), arguments.get("args", ()), strict=False)
    if given.get("weights_path") is not None or given.get("weights_iterator") is not None:
        process.version = None
    if process.version:
        raise RefitError(
            f"this replica is at {process.version}, and a reload would serve the checkpoint under that name. "
            "Update it from its trainer, or give weights_path."
        )
    process.withdraw()


def _before_update(arguments: Arguments) -> None:
    """A trainer that dies in an update leaves it open, and vLLM would refuse all later ones."""
    worker = arguments["self"]
    if takes_refits(worker.vllm_config, worker.vllm_config.model_config) and private.UPDATE_IS_OPEN.of(worker):
        worker.finish_weight_update()
    process.withdraw()


def _note_draft(arguments: Arguments) -> None:
    worker = arguments["self"]
    if takes_refits(worker.vllm_config, worker.vllm_config.model_config) and worker.vllm_config.speculative_config:
        worker.weight_transfer_engine.draft = worker.get_draft_model()


WORKER_HOOKS: Hooks = {
    "init_weight_transfer_engine": (_note_draft, None),
    "sleep": (lambda arguments: process.sleep(), None),
    "wake_up": (None, lambda arguments: process.wake_up(arguments["tags"])),
    "discard": (_discard, None),
    "reload_weights": (_before_reload, check("a reload")),
    "reset_weights": (withdraw, None),
    "start_weight_update": (_before_update, None),
    "start_draft_weight_update": (withdraw, None),
    "finish_weight_update": (None, lambda arguments: process.check("a weight update", only_withdrawn=True)),
    "checkpoint_prepare": (withdraw, None),
    "checkpoint_restore": (None, check("a process checkpoint")),
    "determine_available_memory": (before_sizing_caches, None),
    "compile_or_warm_up_model": (None, after_warm_up),
    "shutdown": (lambda arguments: process.shut_down(), None),
}


def _moving_experts(arguments: Arguments) -> contextlib.AbstractContextManager[None]:
    rows = arguments["expert_weights"]
    first = arguments["ep_rank"] * len(rows[0])
    return process.moving(rows, arguments["new_indices"][first : first + len(rows[0])].tolist())


def install_hooks(config: Any) -> None:
    if config.parallel_config.enable_eplb:
        from vllm.distributed.eplb import eplb_state, rebalance_execute

        # Every rearrangement ends in this function, one layer at a time, and each module has its own name for it.
        for module in (rebalance_execute, eplb_state):
            surround(module, "move_from_buffer", _moving_experts)
    install(resolve_obj_by_qualname(config.parallel_config.worker_cls), WORKER_HOOKS)
