"""How a load went."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from modelexpress.text import plain, rate_text, size_text
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    origin: Literal["peer", "storage"]
    reason: str = ""  # Why storage was read.
    seconds: float  # The whole load, with its waiting.
    transfer_seconds: float = 0  # From the first request for a piece until the last one was verified.
    bytes_by_source: Mapping[str, int] = field(default_factory=dict)  # By the source's worker id.
    bytes_from_storage: int = 0  # Beside those, if peers of other layouts had only some of the weights.
    transport: str = ""


def log_load(source_id: str, rank: int | None, summary: peer_pb2.Summary) -> None:
    """The one line that each load writes."""
    by_size = sorted(summary.bytes_by_source.items(), key=lambda source: -source[1])
    sources = ", ".join(f"{plain(name)} {size_text(nbytes)}" for name, nbytes in by_size)
    fields = {
        "id": source_id,
        "rank": "" if rank is None else str(rank),
        "shard": summary.shard and f'"{summary.shard}"',
        "experts": summary.experts,
        "transport": summary.transport,
        "bytes": summary.bytes and f'"{size_text(summary.bytes)}"',
        "seconds": f"{summary.seconds:.2f}",
        "transfer_seconds": f"{summary.transfer_seconds:.2f}",
        "rate": summary.bytes and f'"{rate_text(summary.bytes, summary.transfer_seconds)}"',
        "sources": sources and f'"{sources}"',
        "from_storage": sources and summary.bytes_from_storage and f'"{size_text(summary.bytes_from_storage)}"',
        "reason": summary.reason and f'"{summary.reason}"',
    }
    log.info("loaded: origin=%s %s", summary.origin, " ".join(f"{k}={v}" for k, v in fields.items() if v))
