"""How the ranks of a replica stay on one path."""

import json
from collections.abc import Sequence
from datetime import timedelta
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist

from modelexpress.errors import RefitError

# The kind of the error that a vote ends in when a rank does not take part.
LOST_RANK = "lost_rank"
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


def gather(groups: Sequence[dist.ProcessGroup], data: bytes) -> list[bytes]:
    """Every rank gets what each rank gave. The groups must connect all ranks."""
    gathered = [data]
    for group in groups:
        ours = json.dumps(list(map(len, gathered))).encode() + b"\n" + b"".join(gathered)
        size = max(int.from_bytes(other, "little") for other in _exchange(group, len(ours).to_bytes(8, "little")))
        gathered = []
        for theirs in _exchange(group, ours.ljust(size, b"\0")):
            lengths, _, joined = theirs.partition(b"\n")
            gathered += [joined[start:end] for start, end in pairwise(accumulate(json.loads(lengths), initial=0))]
    return gathered


def _exchange(group: dist.ProcessGroup, data: bytes, timeout: float | None = None) -> list[bytes]:
    """All ranks must give the same number of bytes."""
    options = dist.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
    options.timeout = _NO_LIMIT
    ours = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    everyones = [torch.empty_like(ours) for _ in range(group.size())]
    work = group.allgather([everyones], [ours], options)
    work.wait() if timeout is None else work.wait(timedelta(seconds=timeout))
    return [other.numpy().tobytes() for other in everyones]


def vote(groups: Sequence[dist.ProcessGroup], ballot: Ballot, timeout: float | None = None) -> Ballot:
    """Every rank gets the gravest ballot, and of those the greatest text. The groups must connect all ranks."""
    for group in groups:
        data = (bytes([ballot.verdict]) + ballot.text.encode(errors="replace"))[:_BALLOT_BYTES]
        winner = max(_exchange(group, data.ljust(_BALLOT_BYTES, b"\0"), timeout))
        ballot = Ballot(Verdict(winner[0]), winner[1:].rstrip(b"\0").decode(errors="ignore"))
    return ballot


def vote_in_time(groups: Sequence[dist.ProcessGroup], ballot: Ballot, timeout: float | None) -> Ballot:
    """An update has a `timeout`, since its server is paused meanwhile."""
    try:
        return vote(groups, ballot, timeout)
    except RuntimeError as error:
        if timeout is None:
            raise
        lost = f"a rank of this replica has died or hangs, so restart the replica: {error}"
        raise RefitError(lost, kind=LOST_RANK) from None
