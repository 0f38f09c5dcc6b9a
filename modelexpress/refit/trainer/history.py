"""A rank that restarts forgets what it has published, so other ranks remember it.

The first and the last rank remember every rank, and every rank remembers those two.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence

from modelexpress.wire.refit_pb2 import TrainerStatus

# No rank runs this many versions ahead of another while their versions are of any use.
_VERSIONS_KEPT = 16


def partners(rank: int, world_size: int) -> Sequence[int]:
    """The ranks that remember this one, and that it remembers."""
    return range(world_size) if rank in (0, world_size - 1) else (0, world_size - 1)


class PartnerHistory:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._lock = threading.Lock()
        self._first_digests: defaultdict[tuple[str, int], dict[int, str]] = defaultdict(dict)

    def note(self, other: TrainerStatus) -> None:
        is_ours = other.world_size == self._world_size and self._rank != other.rank < self._world_size
        if is_ours and other.version and other.rank in partners(self._rank, self._world_size):
            with self._lock:
                self._first_digests[other.version, other.repeat].setdefault(other.rank, other.content_digest)
                if len(self._first_digests) > _VERSIONS_KEPT:
                    del self._first_digests[next(iter(self._first_digests))]

    def added_to(self, own: TrainerStatus) -> TrainerStatus:
        with self._lock:
            status = TrainerStatus(first_digests=self._first_digests.get((own.version, own.repeat)))
        status.MergeFrom(own)
        return status
