"""How a load went."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    origin: Literal["peer", "storage"]
    reason: str = ""  # Why storage was read.
    seconds: float
    bytes_by_source: Mapping[str, int] = field(default_factory=dict)  # By the source's worker id.
    transport: str = ""


def size_text(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes:.0f} B"


def rate_text(nbytes: int, seconds: float) -> str:
    return f"{size_text(nbytes / seconds)}/s" if seconds > 0 else "-"
