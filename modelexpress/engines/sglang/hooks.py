"""SGLang tells a loader nothing after the load, so its scheduler's methods are wrapped."""

from modelexpress.engines.lifecycle import Arguments, Hooks, check, install, lifecycle, withdraw


def _before_release(arguments: Arguments) -> None:
    if "weights" in (arguments["recv_req"].tags or ["weights"]):
        lifecycle.sleep()


def _wake_if_resident(arguments: Arguments) -> None:
    """Also after a release, which SGLang may have refused."""
    if "weights" not in arguments["self"].offload_tags:
        lifecycle.wake_up()


UPDATER_HOOKS: Hooks = {
    "release_memory_occupation": (_before_release, _wake_if_resident),
    "resume_memory_occupation": (None, _wake_if_resident),
    "update_weights_from_disk": (withdraw, check("a reload")),
    "update_weights_from_ipc": (withdraw, check("a weight update")),
    "update_weights_from_distributed": (withdraw, None),
    "update_weights_from_tensor": (withdraw, None),
    "begin_weight_update": (withdraw, None),
    "end_weight_update": (withdraw, check("a weight update")),
    # One of its actions overwrites the weights.
    "check_weights": (withdraw, check("a weight check")),
}


def install_hooks() -> None:
    # The scheduler's module imports the loader's.
    from sglang.srt.managers.scheduler import Scheduler, SchedulerWeightUpdaterManager

    install(SchedulerWeightUpdaterManager, UPDATER_HOOKS)
    if hasattr(SchedulerWeightUpdaterManager, "plugin_weight_update"):  # From 1.0.
        install(SchedulerWeightUpdaterManager, {"plugin_weight_update": (withdraw, None)})
    install(Scheduler, {"run_event_loop": (check("warm-up"), None)})
