"""vLLM tells a loader about sleep only from 0.35, and never about most reloads, so its worker's methods are wrapped."""

from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from modelexpress.engines.caches import caches
from modelexpress.engines.lifecycle import Arguments, Hooks, after_warm_up, check, install, lifecycle, withdraw


def _discard(arguments: Arguments) -> None:
    if "weights" in arguments["tags"]:
        lifecycle.sleep()


def _shut_down(arguments: Arguments) -> None:
    lifecycle.forget()
    caches.close()


WORKER_HOOKS: Hooks = {
    "sleep": (lambda arguments: lifecycle.sleep(), None),
    "wake_up": (None, lambda arguments: lifecycle.wake_up(arguments["tags"])),
    "discard": (_discard, None),
    "reload_weights": (withdraw, check("a reload")),
    "reset_weights": (withdraw, None),
    "start_weight_update": (withdraw, None),
    "start_draft_weight_update": (withdraw, None),
    "finish_weight_update": (None, lambda arguments: lifecycle.check("a weight update", only_withdrawn=True)),
    "checkpoint_prepare": (withdraw, None),
    "checkpoint_restore": (None, check("a process checkpoint")),
    "compile_or_warm_up_model": (None, after_warm_up),
    "shutdown": (_shut_down, None),
}


def install_hooks(config: Any) -> None:
    install(resolve_obj_by_qualname(config.parallel_config.worker_cls), WORKER_HOOKS)
