"""One TensorRT-LLM model, already built by the engine, as the target of a `Load`."""

import functools
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.identity.checkpoint import Checkpoint
from modelexpress.engines.process import process
from modelexpress.engines.trtllm import private
from modelexpress.engines.trtllm.identity import describe_shard, source_identity
from modelexpress.engines.trtllm.ranks import Ranks
from modelexpress.engines.trtllm.request import Request
from modelexpress.engines.trtllm.state import experts_held, facts_of, weights_of
from modelexpress.engines.trtllm.undo import Snapshot
from modelexpress.errors import LoadError
from modelexpress.identity.checkpoint.files import holds_weights, list_files
from modelexpress.identity.checkpoint.revision import model_name
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.status import StartLimit
from modelexpress.load.vote import Ballot
from modelexpress.model.weights import Weights
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings

T = TypeVar("T")


class TrtllmAdapter:
    start_limit: StartLimit | None = None

    def __init__(self, request: Request, model: nn.Module) -> None:
        self._request, self._model, self._ranks = request, model, Ranks(request)
        self._facts: dict[str, str] = {}
        self._snapshot: Snapshot | None = None
        self._tensors: dict[str, Any] = {}
        self._revision, self._was_read = "", False
        self.is_leader = self._ranks.is_leader
        self.family = None

    @functools.cached_property
    def can_read_storage(self) -> bool:
        folder = Path(self._request.checkpoint_dir)
        return not folder.is_dir() or any(map(holds_weights, list_files(folder)))

    def vote(self, ballot: Ballot) -> Ballot:
        return self._ranks.vote(ballot)

    def attempt(self, step: Callable[[], T]) -> T:
        return attempt(step)

    def identify(self) -> tuple[Worker, SourceIdentity, int]:
        request = self._request
        if self._ranks.obstacle:
            raise self._ranks.obstacle
        # This is a collective, so nothing that can fail on one rank alone may come before it.
        shards = self._ranks.gather(getattr(request.engine_identity, "shard_fingerprint", None))
        settings = Settings(server_address=request.server_url) if request.server_url else Settings()
        self._checkpoint = Checkpoint(
            model_name(request.checkpoint_dir), request.checkpoint_dir, settings.model_revision
        )
        identity = source_identity(request, shards, self._checkpoint)
        self.worker, self._revision, self._facts = process.worker(settings), identity.revision, facts_of(self._model)
        return self.worker, identity, request.mapping.rank

    def claim_scope(self, *, was_refused: bool) -> str:
        """The id covers shapes and hardware, so a refusal means that loading reshapes this model. The next source
        would be refused too, and waiting for it would make a fleet read storage one replica after another."""
        return secrets.token_hex(8) if was_refused else ""

    def prepare(self, hints: Mapping[str, str]) -> Weights:
        self._snapshot = Snapshot(self._model)
        self._request.prepare_receiver(self._model)
        return weights_of(self._model, self._facts)

    def adopt(self) -> None:
        """The engine refreshes derived state itself, after `load_model`."""

    def discard(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.restore()

    def read_storage(self, reason: str, *, to_share: bool) -> None:
        request, self._was_read = self._request, True
        try:
            self._tensors = private.STORAGE_LOADER.imported().load_weights(
                request.checkpoint_loader, request.checkpoint_dir, mapping=request.mapping, **request.native_kwargs
            )
        except Exception as error:
            if self.can_read_storage:
                raise
            raise LoadError(
                f"{request.checkpoint_dir} holds no weight files, and peers could not supply them: {reason}. "
                "Start a replica that has the whole checkpoint."
            ) from error

    def hand_over(self) -> dict[str, Any]:
        """Keeps nothing: the engine frees a checkpoint's tensors as it loads them."""
        if self._snapshot:
            self._snapshot.close()
        tensors, self._tensors, self._snapshot = self._tensors, {}, None
        return tensors

    def discover_loaded(self) -> Weights:
        if self._was_read:
            self._checkpoint.require_revision(self._revision)
        return weights_of(self._model, self._facts)

    def hints(self) -> Mapping[str, str]:
        return {}

    def describe(self) -> tuple[str, str]:
        return describe_shard(self._request.mapping), experts_held(self._model)
