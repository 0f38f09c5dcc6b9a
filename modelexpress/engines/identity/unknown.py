"""Settings that an engine has gained since our tables were written. Any of them might change bytes."""

import dataclasses
import re
from collections.abc import Mapping

from modelexpress.errors import IdentityError
from modelexpress.identity.values import setting_text

# These would give each process an id of its own, or would show a secret.
_PER_PROCESS = re.compile(
    r"(\w*_)?(rank|rank_local|index|ports?|port_list|ip|addr|address|host|endpoint|pid|(instance|engine|gpu)_ids?|uuid"
    r"|cpus|timeout\w*|api_key|secret\w*|password|token)",
    re.IGNORECASE,
)


def for_identity(settings: Mapping[str, object]) -> dict[str, object]:
    """Keeps all but what is plainly per-process. Two ids that differ needlessly cost only a storage load."""
    return {name: _comparable(value) for name, value in settings.items() if not _PER_PROCESS.fullmatch(name)}


def _comparable(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return for_identity({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    try:
        setting_text("", value)
    except IdentityError:  # It is a live object, such as a process group.
        return type(value).__name__
    return value
