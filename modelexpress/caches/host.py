"""How the ranks that use one cache folder divide the work. They need not be of one replica, so they use file
locks, which also end with a process that dies."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from modelexpress.errors import CacheError
from modelexpress.identity.source import short_digest

_POLL_SECONDS = 0.05
# The ranks of a replica start within this of each other.
_RECENT_SECONDS = 60


class Lock:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file = path.open("a+")

    def take(self, *, shared: bool = False, wait: float = 0) -> bool:
        deadline = time.monotonic() + wait
        while True:
            try:
                fcntl.flock(self.file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if not self.file.closed:
            fcntl.flock(self.file, fcntl.LOCK_UN)  # A forked compile worker has a copy of the descriptor.
            self.file.close()


class Host:
    """A slot names a rank's place in its replica, such as `3_0`, for which an engine may keep files of its own."""

    def __init__(self, engine_root: Path, source_id: str, roots: Iterable[Path]) -> None:
        # Pods that share the engine's folder may each have their own of the other `roots`.
        place = short_digest(str([socket.gethostname(), *roots]))
        self._source_id = source_id
        self._common, self._own = engine_root / "modelexpress", engine_root / "modelexpress" / f"{source_id}-{place}"

    def compiling(self) -> Lock:
        """Each rank has a share of it until it has warmed up."""
        return Lock(self._common / "compiling")

    def sharing(self) -> Lock:
        return Lock(self._own / "sharing")

    def is_idle(self) -> bool:
        with contextlib.closing(self.compiling()) as lock:
            return lock.take()

    @contextlib.contextmanager
    def installing(self, slot: str, patience: float) -> Iterator[list[str] | None]:
        """None if another rank has just done it, or tried. Otherwise the slots just installed, to be added to."""
        arrived = time.time()
        with contextlib.closing(Lock(self._own / "installing")) as lock:
            if not lock.take(wait=patience):
                raise CacheError(f"another rank has been installing for {patience:g} s")
            lock.file.seek(0)
            ended, slots = os.fstat(lock.file.fileno()).st_mtime, lock.file.read().split()
            installed = slots if slots != ["-"] and arrived - ended < _RECENT_SECONDS else []
            if slot in installed or (slots == ["-"] and ended >= arrived):
                yield None
                return
            try:
                yield installed
            finally:
                lock.file.truncate(0)
                print(*installed or "-", file=lock.file, flush=True)

    def note_warm(self, slot: str, used: Iterable[str]) -> None:
        (self._own / "warm").mkdir(parents=True, exist_ok=True)
        (self._own / "warm" / slot).write_text("\n".join(used))

    def has_warmed_up(self, slot: str) -> bool:
        """In any earlier start with this folder, although a new pod has another host name."""
        return any(self._common.glob(f"{self._source_id}-*/warm/{slot}"))

    def warm(self) -> tuple[list[str], list[str]]:
        """The slots that have warmed up here, and the folders that they used."""
        notes = sorted((self._own / "warm").iterdir())
        return [note.name for note in notes], [line for note in notes for line in note.read_text().splitlines()]
