"""SGLang tells a loader nothing after the load, so its scheduler's methods are wrapped."""

import contextlib
from collections.abc import Iterator

from modelexpress.engines.patching import Arguments, Hooks, install, surround
from modelexpress.engines.process import after_warm_up, before_sizing_caches, check, process, withdraw


def _before_release(arguments: Arguments) -> None:
    if "weights" in (arguments["recv_req"].tags or ["weights"]):
        process.sleep()


def _wake_if_resident(arguments: Arguments) -> None:
    """Also after a release, which SGLang may have refused."""
    if "weights" not in arguments["self"].offload_tags:
        process.wake_up()


def _before_update(arguments: Arguments) -> None:
    """For good: an update may allocate parameters anew, and a share would keep the old ones beside them."""
    process.drop_all()


UPDATER_HOOKS: Hooks = {
    "release_memory_occupation": (_before_release, _wake_if_resident),
    "resume_memory_occupation": (None, _wake_if_resident),
    "update_weights_from_disk": (_before_update, None),
    "update_weights_from_ipc": (_before_update, None),
    "update_weights_from_distributed": (_before_update, None),
    "update_weights_from_tensor": (_before_update, None),
    "begin_weight_update": (_before_update, None),
    # One of its actions overwrites the weights.
    "check_weights": (withdraw, check("a weight check")),
}


@contextlib.contextmanager
def _moving_experts(arguments: Arguments) -> Iterator[None]:
    placed = arguments["new_expert_location_metadata"]
    slots = placed.num_local_physical_experts
    with contextlib.ExitStack() as layers:
        for layer in arguments["update_layer_ids"]:
            experts = placed.physical_to_logical_map_cpu[layer].tolist()[arguments["rank"] * slots :][:slots]
            layers.enter_context(process.moving(arguments["routed_experts_weights_of_layer"][layer], experts))
        yield


def install_hooks() -> None:
    # The scheduler's module imports the loader's.
    from sglang.srt.eplb.expert_location_updater import ExpertLocationUpdater
    from sglang.srt.managers.scheduler import Scheduler, SchedulerWeightUpdaterManager

    surround(ExpertLocationUpdater, "update", _moving_experts)
    install(SchedulerWeightUpdaterManager, UPDATER_HOOKS)
    install(Scheduler, {"init_memory_pools": (before_sizing_caches, None), "run_event_loop": (after_warm_up, None)})
