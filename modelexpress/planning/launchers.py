"""From a launcher's own arguments to a plan."""

from collections.abc import Sequence

from modelexpress.errors import SettingsError
from modelexpress.planning.layout import Plan
from modelexpress.planning.readers import nemo_rl, sglang, slime, vime, vllm
from modelexpress.planning.sources import words_of

_LAUNCHERS = {
    "vllm": vllm.from_command,
    "sglang": sglang.from_command,
    "nemo-rl": nemo_rl.from_command,
    "vime": vime.from_command,
    "slime": slime.from_command,
}


def plan(launcher: str, arguments: Sequence[str]) -> Plan:
    """Resolves what `launcher` would do with `arguments`, which may be its whole command line.

    Raises ValueError, naming the options, for sizes that are invalid or that conflict.
    """
    resolve = _LAUNCHERS.get(launcher.lower().replace("_", "-"))
    if resolve is None:
        raise SettingsError(f"{launcher!r} is not a launcher. Name one of {', '.join(_LAUNCHERS)}, then its arguments.")
    return resolve(words_of(arguments))
