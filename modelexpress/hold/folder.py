"""A holder's folder: the copies in it, and which of them must go to make room."""

import fcntl
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from modelexpress import p2p_pb2
from modelexpress.errors import DiskError
from modelexpress.hold.copy import PARTIAL, Copy
from modelexpress.identity.topology import expected_ranks
from modelexpress.serve import metrics
from modelexpress.text import size_text

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Without --max-bytes. Kubernetes evicts pods from a node whose disk has less than 15% free.
_SHARE_LEFT_FREE = 0.2
# Each has a record in the registry, and a training job may name a new one at every step.
_UNLOADED_ADAPTERS = 256
_COPY_NAME = re.compile(rf"[0-9a-f]{{16}}-[0-9]+-[0-9a-f]{{32}}-[0-9a-f]{{16}}({re.escape(PARTIAL)})?")


class Folder:
    """It never touches a file that is not named as ours are."""

    def __init__(self, path: Path, max_bytes: int | None) -> None:
        self.path, self._max_bytes = path.absolute() / f"v{FORMAT_VERSION}", max_bytes
        self.copies: list[Copy] = []
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DiskError(f"another holder is using {path}. Stop it, or give this one another --dir.") from None
        except OSError as error:
            raise DiskError(f"cannot keep copies in {path}: {error.strerror}. Give a writable --dir.") from None
        for folder in sorted(child for child in self.path.iterdir() if _COPY_NAME.fullmatch(child.name)):
            try:
                self.copies.append(Copy.read(folder))
            except DiskError as error:
                log.warning("deleting %s: %s", folder, error)
                shutil.rmtree(folder, ignore_errors=True)
                metrics.HELD["damaged"].inc(not folder.name.endswith(PARTIAL))

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    def limit(self) -> int:
        self.path.mkdir(parents=True, exist_ok=True)
        available = (disk := shutil.disk_usage(self.path)).free + self.nbytes
        if self._max_bytes is None:
            return max(available - int(disk.total * _SHARE_LEFT_FREE), 0)
        return min(self._max_bytes, available)

    def over_the_limit(self) -> list[Copy]:
        """After a restart with a lower --max-bytes, or as others fill the disk."""
        return _oldest(self.copies, self.nbytes - self.limit(), self.copies)

    def surplus_adapters(self, loaded: Collection[str]) -> list[Copy]:
        """`loaded` has the ids that some replica serves."""
        adapters = [copy for copy in self.copies if copy.identity.mx_source_type == p2p_pb2.MX_SOURCE_TYPE_LORA]
        unloaded = [copy for copy in adapters if copy.key.source_id not in loaded]
        return sorted(unloaded, key=lambda copy: copy.used)[:-_UNLOADED_ADAPTERS]

    def has_every_rank_of(self, copy: Copy) -> bool:
        held = {other.key.rank for other in self.copies if other.key[0] == copy.key.source_id and other.is_whole}
        return held >= set(expected_ranks(copy.identity))

    def in_the_way_of(self, new: Copy) -> list[Copy]:
        """What must go so that all ranks of `new` fit. Raises if that would take anything used since `new` was.

        Otherwise two models that do not both fit would replace each other for ever.
        """
        others = [copy for copy in self.copies if copy.name != new.name]
        siblings = [copy for copy in others if copy.key.source_id == new.key.source_id and copy.is_whole]
        ranks = expected_ranks(new.identity) if _is_weights(new) else []
        missing = {*ranks, new.key.rank} - {copy.key.rank for copy in siblings if copy.key.rank != new.key.rank}
        needed, limit = len(missing) * new.nbytes, self.limit()
        kept = {c.key.source_id for c in others if c.is_whole and _outranks(c, new)} | {new.key.source_id}
        older = [copy for copy in others if not copy.is_whole or copy.key.source_id not in kept]
        excess = sum(copy.nbytes for copy in others) + needed - limit
        leaving = _oldest(older, excess, others)
        if sum(copy.nbytes for copy in leaving) < excess:
            raise DiskError(
                f"its {len(missing)} rank(s) need {size_text(needed)}, which does not fit in {size_text(limit)} beside "
                "what was used since. Raise --max-bytes, or free some of the disk."
            )
        return leaving

    def add(self, copy: Copy) -> None:
        self.copies = [*(other for other in self.copies if other.name != copy.name), copy]

    def remove(self, copy: Copy) -> None:
        copy.delete()
        self.copies = [other for other in self.copies if other is not copy]

    def close(self) -> None:
        self._lock.close()


def _is_weights(copy: Copy) -> bool:
    return copy.identity.mx_source_type == p2p_pb2.MX_SOURCE_TYPE_WEIGHTS


def _outranks(held: Copy, new: Copy) -> bool:
    """An archive is of little use without its model's weights, so it never displaces them."""
    serves_it = _is_weights(held) and not _is_weights(new) and held.identity.model_name == new.identity.model_name
    return serves_it or held.used >= new.used


def _oldest(candidates: list[Copy], nbytes: int, everything: list[Copy]) -> list[Copy]:
    """Enough to free `nbytes`. A replica needs all its ranks, so they go together, and by the one used last."""
    used: defaultdict[str, float] = defaultdict(float)
    for copy in everything:
        used[copy.key.source_id] = max(used[copy.key.source_id], copy.used)
    groups = defaultdict(list)
    for copy in candidates:
        groups[copy.is_whole, used[copy.key.source_id], copy.key.source_id].append(copy)
    leaving: list[Copy] = []
    for _, group in sorted(groups.items()):
        if sum(copy.nbytes for copy in leaving) < nbytes:
            leaving += group
    return leaving
