"""One rank's part in the exchange of one set of caches: install them, compile, then share them."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from modelexpress import limits
from modelexpress.caches import archive, scan
from modelexpress.caches.fetch import PATIENCE_SECONDS, SIZE_HINT, fetch
from modelexpress.caches.host import Host
from modelexpress.caches.install import install
from modelexpress.caches.kinds import Kind
from modelexpress.caches.trust import require_guard
from modelexpress.errors import ModelExpressError
from modelexpress.identity.source import SourceIdentity
from modelexpress.registry import labels
from modelexpress.registry.client.catalog import near_miss
from modelexpress.serve.share import Shard, Share
from modelexpress.serve.worker import Worker
from modelexpress.text import plain, size_text
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

# A file that has not changed in this long, while no rank is warming up, is taken to be finished.
_QUIET_SECONDS = 1
# Some kernels are compiled only for the first requests, so the caches are looked at again, ever less often.
_FIRST_DELAY, _LONGEST_DELAY = 4, 600


class Exchange:
    def __init__(
        self, identity: SourceIdentity, kinds: Sequence[Kind], engine_root: Path, slot: str, worker: Worker
    ) -> None:
        self._identity, self._slot, self._worker = identity, slot, worker
        # Now, since an engine redirects some of these once it compiles.
        self._roots = {kind: root for kind in kinds if (root := kind.root(engine_root))}
        self._host = Host(engine_root, identity.mx_source_id, self._roots.values())
        self._compiling = self._host.compiling()
        self._compiling.take(shared=True, wait=_QUIET_SECONDS)
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._share: Share | None = None
        self._shared: tuple[list[str], list[scan.Entry]] | None = None

    def install(self) -> None:
        started, source_id = time.monotonic(), self._identity.mx_source_id
        with self._host.installing(self._slot, PATIENCE_SECONDS) as installed:
            if installed is None:
                return
            if not (fetched := fetch(self._identity, self._slot, self._worker, only_for_slot=bool(installed))):
                if installed:  # Another rank has just installed all that there is for this one.
                    return
                reason = "; ".join(
                    filter(None, ["no source has this id", near_miss(self._worker.registry, self._identity)])
                )
                log.info('caches not installed: id=%s reason="%s"', source_id, plain(reason))
                return
            added = install(archive.unpack(fetched.archive), self._roots)
            installed += [self._slot, *fetched.slots]
        kinds, size = ",".join(f"{kind}:{count}" for kind, count in added.items()), size_text(len(fetched.archive))
        line = 'caches installed: id=%s source=%s bytes="%s" new_files=%s seconds=%.2f'
        log.info(line, source_id, plain(fetched.source), size, kinds or 0, time.monotonic() - started)

    def warmed_up(self, used: Iterable[str]) -> None:
        with contextlib.closing(self._compiling):
            self._host.note_warm(self._slot, used)
        threading.Thread(target=self._keep_sharing, name="mx-caches", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._compiling.close()
        self._replace(None)

    def _keep_sharing(self) -> None:
        """Every rank waits here, so that another takes over if the one that shares goes away."""
        with contextlib.closing(self._host.sharing()) as lock:
            while not lock.take():
                if self._closed.wait(_FIRST_DELAY):
                    return
            delay = _FIRST_DELAY
            while True:
                try:
                    self._refresh()
                except (ModelExpressError, OSError) as error:
                    log.warning("caches not shared for now: id=%s %s", self._identity.mx_source_id, error)
                if self._closed.wait(delay):
                    return
                delay = min(2 * delay, _LONGEST_DELAY)

    def _look(self) -> tuple[list[str], list[scan.Entry]]:
        while not self._host.is_idle() and not self._closed.wait(_QUIET_SECONDS / 4):
            pass
        slots, used = self._host.warm()
        return slots, [entry for kind, root in self._roots.items() for entry in scan.entries(kind, root, used)]

    def _refresh(self) -> None:
        if (first := self._look()) == self._shared or self._closed.wait(_QUIET_SECONDS):
            return
        (slots, entries), earlier = self._look(), set(first[1])
        finished = [entry for entry in entries if entry in earlier]
        if kept := archive.within_limits(finished):
            if left_out := len(finished) - len(kept):
                limit = f"{size_text(limits.CACHE_BYTES)} and {limits.CACHE_FILES:,} files"
                log.warning("%d cache entries are not shared, since the limit is %s", left_out, limit)
            self._publish(slots, kept)
        self._shared = slots, finished

    def _publish(self, slots: list[str], entries: list[scan.Entry]) -> None:
        require_guard(self._worker)  # The registry may have been down, or another, when we started.
        packed = archive.pack(entries)
        nbytes, notes = len(packed.buffer), {labels.SLOTS: " ".join(slots)[: limits.STRING_LENGTH]}
        self._replace(Shard(self._identity, 0, packed, packed.take_manifest(), {SIZE_HINT: str(nbytes)}, notes))
        count = sum(len(entry.files) for entry in entries)
        log.info('caches shared: id=%s files=%d bytes="%s"', self._identity.mx_source_id, count, size_text(nbytes))

    def _replace(self, shard: Shard | None) -> None:
        with self._lock:
            older, self._share = self._share, None
            try:
                if shard and not self._closed.is_set():
                    self._share = self._worker.offer(shard, peer_pb2.Summary(bytes=shard.weights.pieces.nbytes))
            finally:
                if older:
                    self._worker.drop(older)
