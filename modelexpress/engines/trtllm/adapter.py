"""One TensorRT-LLM model, already built by the engine, as the target of a `Load`."""

import functools
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.models import require_same_checkpoint
from modelexpress.engines.process import process
from modelexpress.engines.trtllm.identity import describe_shard, source_identity
from modelexpress.engines.trtllm.ranks import Ranks
from modelexpress.engines.trtllm.request import Request
from modelexpress.engines.trtllm.state import experts_held, facts_of, weights_of
from modelexpress.engines.trtllm.undo import Snapshot
from modelexpress.errors import LoadError
from modelexpress.identity.checkpoint.files import holds_weights, list_files
from modelexpress.identity.checkpoint.revision import revision_of
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.vote import Ballot
from modelexpress.model.weights import Weights
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings

T = TypeVar("T")


class TrtllmAdapter:
    start_limit = ""

    def __init__(self, request: Request, model: nn.Module) -> None:
        self._request, self._model, self._ranks = request, model, Ranks(request)
        self._facts: dict[str, str] = {}
        self._snapshot: Snapshot | None = None
        self._checkpoint: dict[str, Any] = {}
        self._revision, self._was_read = "", False
        self.is_leader = self._ranks.is_leader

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
        # A collective, so nothing that can fail on one rank comes before it.
        shards = self._ranks.gather(getattr(request.engine_identity, "shard_fingerprint", None))
        settings = Settings(server_address=request.server_url) if request.server_url else Settings()
        identity = source_identity(request, shards, settings.model_revision)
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
        from tensorrt_llm._torch.models.checkpoints.hf.checkpoint_loader import HfCheckpointLoader

        request, self._was_read = self._request, True
        try:
            # The loader's own method is the one that called us.
            self._checkpoint = HfCheckpointLoader.load_weights(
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
        checkpoint, self._checkpoint, self._snapshot = self._checkpoint, {}, None
        return checkpoint

    def discover_loaded(self) -> Weights:
        folder, override = self._request.checkpoint_dir, self.worker.settings.model_revision
        if self._was_read:
            require_same_checkpoint(self._revision, revision_of(folder, override=override))
        return weights_of(self._model, self._facts)

    def hints(self) -> Mapping[str, str]:
        return {}

    def describe(self) -> tuple[str, str]:
        return describe_shard(self._request.mapping), experts_held(self._model)
