"""The public way to load and share weights without an engine."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import torch

from modelexpress.errors import IdentityError, LoadError, SettingsError, WeightsError
from modelexpress.identity.source import SourceIdentity, is_index
from modelexpress.load.calls import Calls
from modelexpress.load.report import LoadReport
from modelexpress.load.status import StartLimit
from modelexpress.load.steps import fill
from modelexpress.load.vote import Ballot
from modelexpress.model.backup import Backup
from modelexpress.model.device.accelerator import device_in_use
from modelexpress.model.discover import Model, check_model, discover, require_memory
from modelexpress.model.gaps import without_gaps
from modelexpress.model.weights import Weights
from modelexpress.serve.drain import drain_on_sigterm, drain_processes
from modelexpress.serve.share import Shard
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings
from modelexpress.wire import peer_pb2

T = TypeVar("T")


class Peer:
    """Loads weights from other peers, and serves them until it closes or the process exits."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings or Settings()
        self._worker = Worker(self._settings, device_in_use()) if self._settings.server_address else None
        self._calls = Calls()
        if self._worker:
            timeout = self._settings.drain_timeout
            drain_on_sigterm(lambda: drain_processes(timeout, [os.getpid()]))

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is SystemExit and self._worker:  # That is how a program's own SIGTERM handler usually ends it.
            self._worker.drain(self._settings.drain_timeout)
        self.close()

    def close(self) -> None:
        """Withdraws every share, and ends any load in another thread. Afterwards the weights may change or be freed.

        A `fallback` that has already begun is the caller's own code, and is not waited for.
        """
        with self._calls.closing():
            if self._worker:
                self._worker.close()

    def share(self, identity: SourceIdentity, rank: int, weights: Model) -> None:
        """Offers weights that are already in place. Readers refuse them if they change afterwards."""
        with self._calls.under_way():
            self._check(identity, rank, weights)
            worker, (state, _) = self._require_worker(), _discover(weights)
            shard = Shard(identity, rank, state, state.take_manifest())
            older = [share for share in worker.shares if (share.shard.identity, share.shard.rank) == (identity, rank)]
            worker.offer(shard, peer_pb2.Summary())
            for share in older:
                worker.drop(share)

    def load(
        self, identity: SourceIdentity, rank: int, weights: Model, fallback: Callable[[], object] | None = None
    ) -> LoadReport:
        """Fills `weights` in place from peers, else calls `fallback`, and then shares them.

        A failed pull may have overwritten anything that a state dict holds, so `fallback` must load all of it.
        """
        with self._calls.under_way():
            self._check(identity, rank, weights)
            if fallback is not None and not callable(fallback):
                raise SettingsError(f"fallback must be a function that loads the weights, not {fallback!r}")
            self._withdraw_shares_of(weights)
            target = _InPlace(self._require_worker, identity, rank, weights, fallback, self._calls)
            tensors = weights.parameters() if isinstance(weights, torch.nn.Module) else weights.values()
            return fill(target, self._settings, sum(t.numel() * t.element_size() for t in tensors)).finish()

    def _require_worker(self) -> Worker:
        if not self._worker:
            raise SettingsError("MX_SERVER_ADDRESS is not set")
        return self._worker

    def _withdraw_shares_of(self, weights: Model) -> None:
        if self._worker and self._worker.shares:
            with contextlib.suppress(WeightsError):
                addresses = discover(weights).spans.address
                for share in self._worker.shares:
                    if np.intersect1d(share.shard.weights.spans.address, addresses).size:
                        self._worker.drop(share)

    def _check(self, identity: SourceIdentity, rank: int, weights: Model) -> None:
        if self._calls.is_closed:
            raise SettingsError("this Peer is closed. Make a new one.")
        if not isinstance(identity, SourceIdentity):
            raise SettingsError(f"identity must be a modelexpress.SourceIdentity, not {type(identity)}")
        if not identity.revision.strip():
            raise IdentityError(
                f"the identity of {identity.model_name} has no revision, so it would match any weights of that name. "
                "Set revision to something that changes whenever they do, such as the Hub commit, "
                "or the revision that `modelexpress seal DIR` prints."
            )
        if not is_index(rank):
            raise SettingsError(f"rank must be a whole number of 0 or more, not {rank!r}")
        check_model(weights)


def _discover(model: Model) -> tuple[Weights, Callable[[], None]]:
    """The weights, and what to call once they have been filled."""
    found = discover(model)
    require_memory(model, found)
    weights, copy_back = without_gaps(found)
    weights.follows_tensors = True
    return weights, copy_back


class _InPlace:
    """A model that the caller has built. It is a replica of one rank."""

    is_leader = True
    family = None
    start_limit: StartLimit | None = None

    def __init__(
        self,
        worker: Callable[[], Worker],
        identity: SourceIdentity,
        rank: int,
        model: Model,
        fallback: Callable[[], object] | None,
        calls: Calls,
    ) -> None:
        self._calls = calls
        self.can_read_storage = fallback is not None
        self._worker, self._identity, self._rank, self._model, self._fallback = worker, identity, rank, model, fallback
        self._weights: Weights | None = None
        self._backup: Backup | None = None

    def vote(self, ballot: Ballot) -> Ballot:
        return ballot

    def attempt(self, step: Callable[[], T]) -> T:
        return step()

    def identify(self) -> tuple[Worker, SourceIdentity, int]:
        return self._worker(), self._identity, self._rank

    def _found(self) -> Weights:
        if not self._weights:
            self._weights, self._copy_back = _discover(self._model)
        return self._weights

    def claim_scope(self, *, was_refused: bool) -> str:
        return f"{self._rank}/{self._found().layout.digest}"

    def prepare(self, hints: Mapping[str, str]) -> Weights:
        self._backup = Backup(self._found())
        return self._found()

    def adopt(self) -> None:
        self._calls.require_open()
        self._copy_back()
        if self._backup:
            self._backup.close()
        self._backup = None

    def discard(self) -> None:
        if self._backup:
            self._backup.close() if self._calls.has_let_go else self._backup.restore()
        self._backup = None

    def read_storage(self, reason: str, *, to_share: bool) -> None:
        self._calls.require_open()
        if self._fallback is None:
            identity = self._identity
            raise LoadError(f"cannot load {identity.model_name} ({identity.mx_source_id} rank {self._rank}): {reason}")
        self._weights = None
        with self._calls.in_callers_code():
            self._fallback()

    def discover_loaded(self) -> Weights:
        """The fallback may have replaced tensors, so they are found anew."""
        self._calls.require_open()
        return _discover(self._model)[0]

    def hints(self) -> Mapping[str, str]:
        return {}

    def describe(self) -> tuple[str, str]:
        return "", ""
