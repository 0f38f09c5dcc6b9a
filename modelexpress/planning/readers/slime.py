"""slime, which runs SGLang. Its dp is attention DP, which lies within tp and so does not divide it."""

from collections.abc import Sequence

from modelexpress.errors import SettingsError
from modelexpress.planning.layout import Plan
from modelexpress.planning.readers import sglang
from modelexpress.planning.readers.rollout import Group, Rollout


def from_command(words: Sequence[str]) -> Plan:
    rollout = Rollout("sglang", words)

    def plan_of(group: Group) -> Plan:
        options = group.options(sglang.VOCABULARY, "sglang-", words)
        options.set("model_path", group.model)
        if options.size(sglang.DP) > 1 and not options.switch(sglang.DP_ATTENTION):
            raise SettingsError(f"{options.shown(sglang.DP)} needs {options.label(sglang.DP_ATTENTION)}")
        group.set_tp(options, sglang.TP, sglang.PP)
        rollout.set_nodes(group, options)
        if rollout.offloads and "enable_memory_saver" not in options:
            options.set("enable_memory_saver", True)
        return sglang.resolve(options)

    return rollout.plan(plan_of)
