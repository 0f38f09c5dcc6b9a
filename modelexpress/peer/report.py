"""How a load went."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)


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


def log_load(source_id: str, rank: int | None, summary: peer_pb2.Summary) -> None:
    """The one line that each load writes."""
    fields = {
        "id": source_id,
        "rank": "" if rank is None else str(rank),
        "shard": summary.shard and f'"{summary.shard}"',
        "experts": summary.experts,
        "transport": summary.transport,
        "bytes": summary.bytes and f'"{size_text(summary.bytes)}"',
        "seconds": f"{summary.seconds:.2f}",
        "rate": summary.bytes and f'"{rate_text(summary.bytes, summary.seconds)}"',
        "reason": summary.reason and f'"{" ".join(summary.reason.split())}"',
    }
    log.info("loaded: origin=%s %s", summary.origin, " ".join(f"{k}={v}" for k, v in fields.items() if v))
