"""verl's checkpoint engine. Importing this module registers it as the back end `modelexpress`."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch
from verl.checkpoint_engine import base

from modelexpress.errors import RefitError
from modelexpress.model.device.accelerator import device_in_use
from modelexpress.parts import boxes
from modelexpress.refit import names
from modelexpress.refit.receiver.whole import WholeReceiver
from modelexpress.refit.run.catalog import Catalog
from modelexpress.refit.run.run import Run, Version
from modelexpress.refit.staging import StagingMemory
from modelexpress.refit.trainer.trainer import Trainer
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings
from modelexpress.threads import DaemonExecutor

# A trainer's rank keeps a bundle or two for each bucket, and limits their number.
_MOST_BUCKETS = 1024


class CheckpointEngine(base.CheckpointEngine):  # type: ignore[misc]
    """Each actor rank and each rollout rank has one. Keys that it does not name are fields of `Settings`."""

    def __init__(self, bucket_size: int, is_master: bool = False, run: str = "", **settings: Any) -> None:
        self._bucket_size, self._settings = bucket_size, Settings(**settings)
        self._proposed_run = names.checked("run", run or f"verl-{secrets.token_hex(6)}")
        self._place: tuple[str, int | None, int] | None = None
        self._version, self._updates = "", 0
        self._trainer: Trainer | None = None
        self._run: Run | None = None
        self._receivers: list[WholeReceiver] = []
        self._owned = contextlib.ExitStack()

    def prepare(self) -> dict[str, str]:
        """verl may send one step twice, so each update has a name of its own."""
        self._updates += 1
        return {"run": self._proposed_run, "version": f"{self._updates}-{secrets.token_hex(4)}"}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, str]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        def arguments(ranks: list[Any]) -> dict[str, list[Any]]:
            common = {**metadata[0], "world_size": actor_wg_world_size}
            return {"rank": ranks, **{name: [value] * len(ranks) for name, value in common.items()}}

        return arguments(list(range(actor_wg_world_size))), arguments([None] * rollout_world_size)

    def init_process_group(self, *, run: str, version: str, rank: int | None, world_size: int) -> None:
        """verl calls this for every update. `rank` is None on the rollout's side."""
        self._version = version
        if self._place == (run, rank, world_size):
            return
        self.close()
        if rank is None:
            self._owned.callback((worker := Worker(self._settings, device_in_use())).close)
            worker.transports.agents.keeps_idle_agent = True
            memory = StagingMemory(self._settings.refit_device_bytes)
            self._run, self._receivers = Run(run, worker), [WholeReceiver(worker, memory) for _ in range(2)]
            for receiver in self._receivers:
                self._owned.callback(receiver.close)
        else:
            self._trainer = self._owned.enter_context(Trainer(run, rank, world_size, self._settings))
        self._place = run, rank, world_size

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> dict[str, float]:
        """It blocks, since the stream runs collectives that need this thread's device and gradient mode."""
        if not self._trainer:
            raise RefitError("this engine cannot send. Call init_process_group with an actor's rank first.")
        started = time.monotonic()
        self._trainer.publish(self._version, weights, unwrap=False)  # verl names them for its own rollout.
        return {"perf/mx_publish_time": time.monotonic() - started}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """verl passes whole tensors to an engine in another process. One bucket is pulled while the last is passed."""
        if not (run := self._run):
            raise RefitError("this engine cannot receive. Call init_process_group first.")
        with run.hold_version(self._version, is_awaited=False):
            version = await asyncio.to_thread(run.find, self._version, expected=True)
            buckets = list(_buckets(version.catalog, self._bucket_size))
            job = self._begin(version, buckets[0], 0)
            try:
                for number in range(1, len(buckets) + 1):
                    tensors = await asyncio.wrap_future(job)
                    if number < len(buckets):
                        job = self._begin(version, buckets[number], number)
                    for pair in tensors:
                        yield pair
            finally:
                wait([job])  # Or the next update could begin while this pull still writes.

    def _begin(self, version: Version, bucket: list[str], number: int) -> Future[Iterator[tuple[str, torch.Tensor]]]:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return DaemonExecutor().submit(self._receivers[number % 2].pull, version, bucket, device)

    def finalize(self) -> None:
        """Everything is kept for the next update."""

    def close(self) -> None:
        self._place, self._trainer, self._run, self._receivers = None, None, None, []
        self._owned.close()


def _buckets(catalog: Catalog, bucket_size: int) -> Iterator[list[str]]:
    sizes = {name: boxes.volume(boxes.whole(form.shape)) * form.dtype.itemsize for name, form in catalog.forms.items()}
    limit, bucket, nbytes = max(bucket_size, sum(sizes.values()) // _MOST_BUCKETS), list[str](), 0
    for name, size in sizes.items():
        if bucket and nbytes + size > limit:
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(name)
        nbytes += size
    yield bucket


base.CheckpointEngineRegistry.register("modelexpress")(CheckpointEngine)
