"""A rank that restarts forgets what it has published, so the first and the last rank remember it for all."""

import threading
from collections import defaultdict

from modelexpress.wire.refit_pb2 import TrainerStatus

# No rank runs this many versions ahead of another while their versions are of any use.
_VERSIONS_KEPT = 16


def witnesses(world_size: int) -> set[int]:
    """They are on different hosts if any two ranks are."""
    return {0, world_size - 1}


class Witness:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._lock = threading.Lock()
        self._first_digests: defaultdict[tuple[str, int], dict[int, str]] = defaultdict(dict)

    def note(self, other: TrainerStatus) -> None:
        is_ours = other.world_size == self._world_size and self._rank != other.rank < self._world_size
        if self._rank in witnesses(self._world_size) and is_ours and other.version:
            with self._lock:
                self._first_digests[other.version, other.repeat].setdefault(other.rank, other.content_digest)
                if len(self._first_digests) > _VERSIONS_KEPT:
                    del self._first_digests[next(iter(self._first_digests))]

    def added_to(self, own: TrainerStatus) -> TrainerStatus:
        with self._lock:
            status = TrainerStatus(first_digests=self._first_digests.get((own.version, own.repeat)))
        status.MergeFrom(own)
        return status
