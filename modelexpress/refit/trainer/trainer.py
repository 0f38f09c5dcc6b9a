"""The public way to publish versions of weights."""

import contextlib
import logging
import multiprocessing.util
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import nn

from modelexpress import limits, p2p_pb2
from modelexpress.errors import RefitError, SettingsError
from modelexpress.identity.source import is_index
from modelexpress.model.device.accelerator import device_in_use
from modelexpress.refit import names
from modelexpress.refit.run.run import Run, Version
from modelexpress.refit.slices import Slice, own_part
from modelexpress.refit.trainer.history import PartnerHistory
from modelexpress.refit.trainer.service import TrainerService
from modelexpress.refit.trainer.store import TrainerStore
from modelexpress.refit.trainer.upload import Uploads
from modelexpress.refit.trainer.wrappers import unwrapped
from modelexpress.registry import labels
from modelexpress.registry.convert import to_wire
from modelexpress.serve import metrics
from modelexpress.serve.share import new_name
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings
from modelexpress.text import plain
from modelexpress.wire.refit_pb2_grpc import add_TrainerServiceServicer_to_server
from modelexpress.wire.swarm_pb2 import SyncRequest

log = logging.getLogger(__name__)

_Value = torch.Tensor | Slice
_FAILURES_NAMED = 3


class Trainer:
    """One rank of a trainer. It serves its part of the latest version until it closes or the process exits."""

    def __init__(
        self, run: str, rank: int | None = None, world_size: int | None = None, settings: Settings | None = None
    ) -> None:
        """`rank` and `world_size` default to those of torch's default process group, or to a trainer of one rank."""
        if rank is None and world_size is None:
            rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if rank is None or world_size is None or not (is_index(rank) and is_index(world_size) and rank < world_size):
            raise SettingsError(f"give both a rank and a greater world_size, not {rank!r} and {world_size!r}")
        self.run, self.rank, self.world_size = names.checked("run", run), rank, world_size
        self.settings = settings = settings or Settings()
        self.version: str | None = None
        self.awaited: Version | None = None  # What `wait` last saw.
        self._repeats: Counter[str] = Counter()
        self._identity, self._worker_id = names.trainer_identity(self.run, world_size), new_name()
        with contextlib.ExitStack() as stack:
            worker = Worker(settings, device_in_use(), limits.MESSAGE_BYTES)
            worker.transports.agents.keeps_idle_agent = True
            stack.callback(worker.close)
            self._run, self._store = Run(self.run, worker), TrainerStore(self._identity, rank, world_size, worker)
            stack.callback(self._store.close)
            self._history = PartnerHistory(rank, world_size)
            service = TrainerService(self._worker_id, self._store, self._history, worker.trust)
            add_TrainerServiceServicer_to_server(service, worker.server.grpc)  # type: ignore[arg-type]
            self._endpoint = worker.server.listen()
            stack.callback(worker.heartbeat.keep_listed(self._records))
            self._uploads = Uploads(self.run, worker) if settings.refit_store else None
            if self._uploads:
                stack.callback(self._uploads.finish)
            self._close = multiprocessing.util.Finalize(None, stack.pop_all().close, exitpriority=1)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def publish(
        self,
        version: str | int,
        weights: nn.Module | Mapping[str, _Value] | Iterable[tuple[str, _Value]],
        *,
        base: str | int | None = None,
        unwrap: bool = True,
    ) -> None:
        """Copies this rank's shards, in place of the last version once nobody is pulling that. The weights may
        change as soon as this returns. Readers that hold `base` get only the changes."""
        name, base_name = names.checked("version", version), "" if base is None else names.checked("base", base)
        self._repeats[name] += 1  # A call that fails counts too, or its retry would pass for the others' first.
        if not self._close.still_active():
            raise SettingsError("this Trainer is closed. Make a new one.")
        weights = weights.state_dict() if isinstance(weights, nn.Module) else weights
        if not isinstance(weights, Iterable):
            raise SettingsError(f"weights must be a state dict or pairs of a name and a tensor, not {type(weights)}")
        named = unwrapped if unwrap else iter
        for key, value in named(weights.items()) if isinstance(weights, Mapping) else ():
            own_part(key, value, self.rank, self.world_size)  # So that bad input does not cost the last version.
        stream = iter(weights.items() if isinstance(weights, Mapping) else weights)
        try:
            self._replace(name, named(stream), base_name)
        except Exception:
            for _ in stream:  # A stream may run collectives, in which the other ranks wait for us.
                pass
            raise

    def _replace(self, name: str, weights: Iterable[tuple[str, _Value]], base: str) -> None:
        self._store.announce(name)
        if self._uploads:
            self._uploads.finish()
        if self.version is not None:
            try:
                self._run.wait_for_readers(self.version)
            except RefitError as error:
                log.warning("replacing version %s, which may still have readers: %s", self.version, error)
        self.version = None
        with metrics.REFIT_SECONDS["publish"].time():
            self._store.fill(name, weights, base, self._repeats[name])
        self.version = name
        for status in self._run.exchange_statuses(self._store.status) if self.world_size > 1 else ():
            self._history.note(status)
        if self._uploads:
            self._uploads.begin(self._store.status, self._store.copies, base)

    def wait(self) -> None:
        """Returns once the latest version is visible and nobody is pulling it. Raises RefitError if the ranks do not
        cover it, or if a pull has failed since this rank last called it."""
        if self.version is None:
            raise RefitError("there is no version to wait for. Call publish first.")
        self.awaited = self._run.find(self.version)
        publication = self.awaited.publication
        if self._uploads:
            self._uploads.wait_for(publication)
        if failures := self._run.wait_for_readers(self.version, collector=self._worker_id):
            more = f"; and {len(failures) - _FAILURES_NAMED} more" if len(failures) > _FAILURES_NAMED else ""
            raise RefitError(
                plain(f"{publication} did not reach every rank: {'; '.join(failures[:_FAILURES_NAMED])}{more}")
            )

    def _records(self) -> tuple[p2p_pb2.PublishMetadataRequest, SyncRequest]:
        identity, worker_id = self._identity, self._worker_id
        worker = p2p_pb2.WorkerMetadata(
            worker_rank=self.rank, status=p2p_pb2.SOURCE_STATUS_READY, worker_grpc_endpoint=self._endpoint
        )
        if self.settings.refit_store:
            worker.topology[labels.STORE] = self.settings.refit_store.partition("?")[0]
        return (
            p2p_pb2.PublishMetadataRequest(identity=to_wire(identity), worker=worker, worker_id=worker_id),
            SyncRequest(
                mx_source_id=identity.mx_source_id, rank=self.rank, worker_id=worker_id, state=SyncRequest.COMPLETE
            ),
        )
