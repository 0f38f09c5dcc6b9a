"""vime, which runs `vllm serve` with vLLM's own data parallelism."""

from collections.abc import Sequence
from dataclasses import replace

from modelexpress.planning.layout import Plan
from modelexpress.planning.readers import vllm
from modelexpress.planning.readers.rollout import Group, Rollout

_ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
# For dp with sleep mode: each option, as vLLM's flag and as vime's.
_CAUTIOUS = {
    "enforce_eager": ("--enforce-eager", "--vllm-enforce-eager"),
    "async_scheduling": ("--no-async-scheduling", "--no-vllm-async-scheduling"),
}


def from_command(words: Sequence[str]) -> Plan:
    rollout = Rollout("vllm", words)

    def plan_of(group: Group) -> Plan:
        options = group.options(vllm.VOCABULARY, "vllm-", words)
        options.set("model", group.model)
        group.set_tp(options, vllm.TP, vllm.PP, vllm.PCP, vllm.DP)
        rollout.set_nodes(group, options)
        if rollout.offloads and "enable_sleep_mode" not in options:
            options.set("enable_sleep_mode", True)

        at_risk = options.size(vllm.DP) > 1 and options.switch("enable_sleep_mode")
        advice = [flags for name, flags in _CAUTIOUS.items() if at_risk and name not in options]
        if advice:
            ours = " ".join(flag for _, flag in advice)
            options.notes.append(f"With dp above 1 and sleep mode, consider adding {ours}.")
        suggested = tuple(flag for flag, _ in advice)
        return replace(vllm.resolve(options), environment=dict(_ENVIRONMENT), suggested_flags=suggested)

    return rollout.plan(plan_of)
