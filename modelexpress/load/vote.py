"""How the ranks of a replica stay on one path."""

from collections.abc import Sequence
from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist

_BALLOT_BYTES = 1024
# The group's own timeout would end a slower rank's load while it advances. A rank that dies closes its sockets.
_NO_LIMIT = timedelta(days=365)


class Verdict(IntEnum):
    GO = 0
    NO_SOURCE = 1  # Another source might yet do.
    STOP = 2


class Ballot(NamedTuple):
    verdict: Verdict
    text: str = ""
    kind: str = ""  # Of the error. It stays with its own rank.


def vote(groups: Sequence[dist.ProcessGroup], ballot: Ballot, timeout: float | None = None) -> Ballot:
    """Every rank gets the gravest ballot, and of those the greatest text. The groups must connect all ranks."""
    options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
    options.timeout = _NO_LIMIT
    for group in groups:
        data = (bytes([ballot.verdict]) + ballot.text.encode(errors="replace"))[:_BALLOT_BYTES]
        ours = torch.frombuffer(bytearray(data.ljust(_BALLOT_BYTES, b"\0")), dtype=torch.uint8)
        everyones = [torch.empty_like(ours) for _ in range(group.size())]
        work = group.allgather([everyones], [ours], options)
        work.wait() if timeout is None else work.wait(timedelta(seconds=timeout))
        winner = max(other.numpy().tobytes() for other in everyones)
        ballot = Ballot(Verdict(winner[0]), winner[1:].rstrip(b"\0").decode(errors="ignore"))
    return ballot
