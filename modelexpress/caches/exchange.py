"""One rank's part in the exchange of one set of caches: install them, compile, then share them."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from modelexpress import limits
from modelexpress.caches import archive, contents, scan
from modelexpress.caches.fetch import PATIENCE_SECONDS, Fetched, Refs, fetch, listed, shard_of, slots_of
from modelexpress.caches.host import Host
from modelexpress.caches.install import install
from modelexpress.caches.kinds import Kind
from modelexpress.caches.trust import require_guard
from modelexpress.errors import ModelExpressError
from modelexpress.identity.source import SourceIdentity
from modelexpress.registry import labels
from modelexpress.registry.client.catalog import near_miss
from modelexpress.serve import metrics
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
        self.source_id = identity.mx_source_id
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
        with self._host.installing(self._slot, PATIENCE_SECONDS) as installed:
            if installed is None:
                return
            started, needs = time.monotonic(), functools.partial(contents.lacks_any, self._roots)
            choose = functools.partial(self._for_our_slot, only=bool(installed))
            if fetched := fetch(self._identity, self._worker, choose, needs):
                self._unpack(fetched, started)
                installed += [self._slot, *slots_of(fetched.ref)]
            elif not installed:  # Otherwise another rank has just installed all that there is for this one.
                miss = near_miss(self._worker.registry, self._identity)
                reason = "; ".join(filter(None, ["no source has this id", miss]))
                log.info('caches not installed: id=%s reason="%s"', self.source_id, plain(reason))
                metrics.CACHES["missed"].inc()

    def _for_our_slot(self, refs: Refs, *, only: bool) -> Refs:
        ours = [ref for ref in refs if self._slot in slots_of(ref)]
        return ours if only else ours + [ref for ref in refs if self._slot not in slots_of(ref)]

    def _unpack(self, fetched: Fetched, started: float) -> None:
        source = plain(fetched.ref.worker_id)
        if fetched.archive is None:
            log.info("caches already present: id=%s source=%s", self.source_id, source)
            metrics.CACHES["present"].inc()
            return
        added = install(archive.unpack(fetched.archive), self._roots)
        kinds, size = ",".join(f"{kind}:{count}" for kind, count in added.items()), size_text(len(fetched.archive))
        line = 'caches installed: id=%s source=%s bytes="%s" new_files=%s seconds=%.2f'
        log.info(line, self.source_id, source, size, kinds or 0, time.monotonic() - started)
        metrics.CACHES["installed"].inc()

    def is_on_offer(self) -> bool:
        """Whether some source has this rank's files."""
        return bool(self._for_our_slot(listed(self._identity, self._worker), only=True))

    def has_warmed_up_here(self) -> bool:
        return self._host.has_warmed_up(self._slot)

    def has_entries(self) -> bool:
        return bool(self._entries()[1])

    @contextlib.contextmanager
    def not_compiling(self) -> Iterator[None]:
        """A replica that uses the same folder could otherwise never share what it has compiled."""
        self._compiling.close()
        try:
            yield
        finally:
            self._compiling = self._host.compiling()
            self._compiling.take(shared=True, wait=_QUIET_SECONDS)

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
        return self._entries()

    def _entries(self) -> tuple[list[str], list[scan.Entry]]:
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
        self._replace(shard_of(self._identity, packed, notes, contents.as_hints(entries)))
        metrics.CACHES["shared"].inc()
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
