"""Keeps a holder's whole copies on offer for as long as they are intact."""

import contextlib
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Collection

from modelexpress.caches.trust import is_code, require_guard
from modelexpress.errors import DiskError, ModelExpressError
from modelexpress.hold.copy import Copy, Key
from modelexpress.hold.folder import Folder
from modelexpress.registry import labels
from modelexpress.serve import metrics
from modelexpress.serve.parts import PartList
from modelexpress.serve.share import Shard, Share, new_name
from modelexpress.serve.worker import Worker
from modelexpress.text import plain
from modelexpress.threads import DaemonExecutor
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

# A disk can lose bits without any write.
_CHECK_ALL_SECONDS = 24 * 3600
_LONGEST_DELAY = 3600


class Offers:
    """Only the holder's main loop calls this. Other threads do no more than withdraw a damaged copy."""

    def __init__(self, folder: Folder, worker: Worker, models: Collection[str]) -> None:
        self._folder, self._worker, self._models = folder, worker, models
        self._shares: dict[Copy, Share] = {}
        self._name = new_name()
        self._unchecked: queue.SimpleQueue[Copy] = queue.SimpleQueue()
        self._waiting: set[Copy] = set()  # Those in that queue.
        self._all_checked_at = time.monotonic()
        self._looks: dict[Copy, tuple[float, float]] = {}  # When to look again, and the delay after that.
        threading.Thread(target=self._keep_checking, name="mx-check", daemon=True).start()

    def shard(self, copy: Copy) -> Shard:
        record, notes = copy.record, {**copy.record.notes, labels.HOLDER: "yes"}
        if parts := PartList(copy.store, record.parts) if record.HasField("parts") else None:
            notes[labels.REPLICA] = self._name
        hints = dict(record.description.hints)
        return Shard(copy.identity, copy.key.rank, copy.store, copy.manifest, hints, notes, parts=parts)

    def on_damage(self, copy: Copy) -> Callable[[str], None]:
        return functools.partial(self._note_damage, copy)

    def publish(self, copy: Copy, share: Share) -> None:
        self._shares[copy] = share
        self._worker.publish(share, peer_pb2.Summary(origin="holder", bytes=copy.store.pieces.nbytes))

    def delete(self, copy: Copy) -> None:
        self._withdraw(copy)
        self._folder.remove(copy)

    def refresh(self) -> list[str]:
        """Offers a copy at once, since reading 600 GB back takes minutes. Returns why some could not be offered."""
        problems = []
        if is_check_due := time.monotonic() - self._all_checked_at > _CHECK_ALL_SECONDS:
            self._all_checked_at = time.monotonic()
        for copy in self._folder.copies:
            if not copy.is_whole or copy.identity.model_name not in self._models:
                continue
            try:
                if not copy.damage and copy not in self._shares:
                    self._offer(copy)
            except ModelExpressError as error:
                problems.append(f"not offering {copy}: {error}")
                continue
            if copy.damage:
                self._set_aside(copy)
            elif (copy.has_changed() or is_check_due) and copy not in self._waiting:
                self._waiting.add(copy)
                self._unchecked.put(copy)
        return problems

    def look_again(self, pullable: Collection[Key]) -> None:
        """A copy may have been set aside for an error that has passed, with nobody left to pull it from."""
        partial = [copy for copy in self._folder.copies if not copy.is_whole and copy.key not in pullable]
        self._looks = {copy: self._looks.get(copy, (0, 1)) for copy in partial}
        for copy, (due, delay) in self._looks.items():
            if time.monotonic() >= due:
                with contextlib.suppress(DiskError, OSError), contextlib.closing(copy):
                    if len(copy.open_to_fill(lambda cause: None)) == copy.manifest.count:
                        copy.make_whole()
                        log.info("%s is intact after all", plain(str(copy)))
                    delay = math.inf  # Every piece could be read, so another look would find the same.
                self._looks[copy] = time.monotonic() + delay, min(2 * delay, _LONGEST_DELAY)

    def _offer(self, copy: Copy) -> None:
        if is_code(copy.identity):
            require_guard(self._worker)
        try:
            copy.open(self.on_damage(copy))
        except OSError as error:
            copy.damage = f"cannot open its file: {error.strerror}"
        else:
            self.publish(copy, Share(self.shard(copy), self._worker))

    def _set_aside(self, copy: Copy) -> None:
        log.warning("%s is damaged, and will be pulled again: %s", plain(str(copy)), plain(copy.damage))
        metrics.HELD["damaged"].inc()
        self._withdraw(copy)
        copy.set_aside()

    def _withdraw(self, copy: Copy) -> None:
        if share := self._shares.pop(copy, None):
            self._worker.drop(share)

    def _note_damage(self, copy: Copy, cause: str) -> None:
        """Withdrawing waits for the threads that send, of which the caller may be one."""
        copy.damage = cause
        if share := self._shares.get(copy):
            DaemonExecutor().submit(share.withdraw)

    def _keep_checking(self) -> None:
        while True:
            self._waiting.discard(copy := self._unchecked.get())
            try:
                copy.check()
            except DiskError as error:
                if copy.is_open:  # Otherwise it was dropped meanwhile.
                    self._note_damage(copy, str(error))
            del copy
