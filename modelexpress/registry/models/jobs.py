"""The downloads that are under way. All callers that want the same one follow one child process."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from google.protobuf.json_format import Parse

from modelexpress import limits
from modelexpress.registry.models.cache import CachedModel
from modelexpress.text import plain
from modelexpress.wire import model_pb2 as pb

log = logging.getLogger(__name__)

_RUNNING, _WAITING, _TRIES = 4, 256, 3


class _Job:
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.update = pb.ModelStatusUpdate(message="waiting to download")
        self.changed = asyncio.Event()

    def report(self, update: pb.ModelStatusUpdate) -> None:
        self.update, changed, self.changed = update, self.changed, asyncio.Event()
        changed.set()


class Downloads:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._jobs: dict[tuple[str, ...], _Job] = {}
        # Requests that need little or nothing must not wait for hours behind those that need 600 GB.
        self._large, self._small = asyncio.Semaphore(_RUNNING), asyncio.Semaphore(_RUNNING)

    async def follow(self, name: str, revision: str, ignore_weights: bool) -> AsyncIterator[pb.ModelStatusUpdate]:
        """The download goes on if its callers leave."""
        if not (job := self._jobs.get(key := (name, revision, "small" if ignore_weights else "all"))):
            limits.check("the number of downloads", len(self._jobs) + 1, _WAITING)
            job = self._jobs[key] = _Job()
            job.task = asyncio.create_task(self._run(key, job))
        while True:
            update, changed = job.update, job.changed
            yield update
            if update.status != pb.DOWNLOADING:
                return
            await changed.wait()

    async def _run(self, key: tuple[str, ...], job: _Job) -> None:
        outcome = pb.ModelStatusUpdate(
            status=pb.ERROR, message="the download keeps dying. Give the registry more memory"
        )
        try:
            async with self._large if await asyncio.to_thread(self._is_large, *key) else self._small:
                for _ in range(_TRIES):
                    if ended := await self._run_child(key, job):
                        outcome = ended
                        break
        finally:
            del self._jobs[key]
            job.report(outcome)
        if outcome.status == pb.ERROR:
            log.warning("%s", plain(outcome.message))

    def _is_large(self, name: str, revision: str, which: str) -> bool:
        known = (model := CachedModel(self._root, name)).listing(revision)
        return which == "all" and not (known and all(model.has(known.commit, file) for file in known.files))

    async def _run_child(self, key: tuple[str, ...], job: _Job) -> pb.ModelStatusUpdate | None:
        """Returns None if it was killed."""
        # The client's chunk cache and logs would go to the home folder, which may be read-only.
        env = {"HF_XET_CACHE": str(self._root / ".xet"), **os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        env["HF_HUB_DISABLE_SHARED_BLOBS"] = "1"  # Or a model's bytes would outlast its folder.
        command, pipe = [sys.executable, "-m", "modelexpress.registry.models.download"], asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(*command, self._root, *key, stdin=pipe, stdout=pipe, env=env)
        try:
            while child.stdout and (line := await child.stdout.readline()).endswith(b"\n"):
                if (update := Parse(line, pb.ModelStatusUpdate())).status != pb.DOWNLOADING:
                    return update
                job.report(update)
            return None
        finally:
            if child.stdin:
                child.stdin.close()  # That ends it.
            await child.wait()

    async def close(self) -> None:
        tasks = [job.task for job in self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
