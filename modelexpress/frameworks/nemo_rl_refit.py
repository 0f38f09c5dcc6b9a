"""NeMo-RL's checkpoint engine, for `refit_transport`. It needs no base class, so NeMo-RL is not imported."""

import contextlib
import secrets
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from typing import Any

import torch

from modelexpress.errors import RefitError, SettingsError
from modelexpress.peer.node import Node
from modelexpress.refit import names
from modelexpress.refit.receiver import Receiver, Tensors
from modelexpress.refit.run import Run
from modelexpress.refit.slices import Slice
from modelexpress.refit.trainer import Trainer
from modelexpress.settings import Settings
from modelexpress.text import ranges

_Metadata = Sequence[dict[str, Any]]  # What each rank's `prepare` gave, the policy's first.


class CheckpointEngine:
    """Each policy rank and each rollout rank has one. Keys that it does not name are fields of `Settings`."""

    shard_expert_weights = False  # The rollout's own loaders choose its experts.

    def __init__(
        self, bucket_size: int, release_after_refit: bool = False, run: str = "", deltas: bool = False, **settings: Any
    ) -> None:
        if not isinstance(deltas, bool):
            raise SettingsError(f"deltas must be true or false, not {deltas!r}")
        if deltas and release_after_refit:
            raise SettingsError("deltas need the last version, which release_after_refit frees. Turn one of them off.")
        self._bucket_size, self._deltas, self._settings = bucket_size, deltas, Settings(**settings)
        self._run = run if run == "" else names.checked("run", run)
        self._session, self._refits = "", 0
        self._trainer: Trainer | None = None
        self._rollout: tuple[Receiver, _Vote] | None = None
        self._owned = contextlib.ExitStack()

    def get_target_weight_layout(self) -> None:
        """None makes Megatron's workers yield whole tensors."""

    def prepare(self) -> dict[str, str]:
        return {"session": secrets.token_hex(6)}

    def init_policy_process_group(
        self, *, worker_rank: int, train_world_size: int, rollout_world_size: int, metadata: _Metadata
    ) -> None:
        trainer = Trainer(self._join(metadata), worker_rank, train_world_size, self._settings)
        self._trainer = self._owned.enter_context(trainer)

    def init_rollout_process_group(
        self, *, rollout_rank: int, train_world_size: int, rollout_world_size: int, metadata: _Metadata
    ) -> None:
        run, node = self._join(metadata), Node(self._settings)
        self._owned.callback(node.close)
        receiver = Receiver(run, node)
        self._owned.callback(receiver.close)
        vote = _Vote(f"nemo-rl-{self._session}/votes", rollout_rank, rollout_world_size, node)
        self._owned.callback(vote.close)
        self._rollout = receiver, vote

    def _join(self, metadata: _Metadata) -> str:
        """NeMo-RL passes no step, so both sides count refits, under a name that no earlier set-up has used."""
        self.finalize()
        self._session, self._refits = metadata[0]["session"], 0
        return self._run or f"nemo-rl-{self._session}"

    def _next_version(self) -> str:
        """A refit that fails is counted too, since the other side may not know that it failed."""
        self._refits += 1
        return f"{self._session}-{self._refits}"

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """It blocks, since the stream runs collectives that need this thread's device and gradient mode."""
        if not (trainer := self._trainer):
            raise RefitError("this engine cannot send. Call init_policy_process_group first.")
        trainer.publish(self._next_version(), weights, base=trainer.version if self._deltas else None)

    async def receive_weight_batches(self) -> AsyncGenerator[Tensors, None]:
        """The first refit yields every tensor twice: as a stand-in that records what is read, then with its values."""
        if not self._rollout:
            raise RefitError("this engine cannot receive. Call init_rollout_process_group first.")
        (receiver, vote), name = self._rollout, self._next_version()
        caution = ""
        try:
            with vote.on(name), receiver.run.attending(name, is_awaited=False):
                version = receiver.run.find(name, expected=True)
                if not receiver.is_planned(version):
                    caution = " (planning may have changed this rank's scales, so refit before it generates)"
                    with receiver.planning(version) as stand_ins:
                        for batch in self._batches(stand_ins):
                            yield batch
                receiver.pull(version)
        except RefitError as error:
            raise RefitError(f"{error}{caution}") from None
        with receiver.tensors() as tensors:
            for batch in self._batches(tensors):
                yield batch

    def _batches(self, tensors: Tensors) -> Iterator[Tensors]:
        """For FP8, NeMo-RL quantises a whole batch before it loads any of it."""
        start = size = 0
        for end, (_, tensor) in enumerate(tensors, 1):
            size += tensor.nbytes
            if size >= self._bucket_size or end == len(tensors):
                yield tensors[start:end]
                start, size = end, 0

    def finalize(self) -> None:
        self._trainer = self._rollout = None
        self._owned.close()


class _Vote:
    """Rollout replicas share no process group. A version is visible only once all of a run's ranks have published
    it, so they vote in a run of their own: each publishes one tensor, whose name is its vote."""

    def __init__(self, run: str, rank: int, world_size: int, node: Node) -> None:
        self._ballots = Run(run, node, role="rollout")
        self._voter = Trainer(run, rank, world_size, node.settings.model_copy(update={"transport": "tcp"}))
        self.close = self._voter.close

    @contextlib.contextmanager
    def on(self, version: str) -> Iterator[None]:
        """Ends without an error only if it has done so on every rank."""
        outcome, voter = "failed", self._voter
        try:
            yield
            outcome = "pulled"
        finally:
            voter.publish(version, {f"{voter.rank} {outcome}": Slice(torch.zeros(1, device="cpu"), [0], [1])})
        refusal = f"version {version} was not installed"
        try:
            votes = self._ballots.find(version, expected=True).catalog.forms
        except RefitError as error:
            raise RefitError(f"{refusal}, since not every rank is known to have pulled it: {error}") from None
        if failed := [rank for rank in range(voter.world_size) if f"{rank} pulled" not in votes]:
            raise RefitError(f"{refusal}, since rollout rank {ranges(failed)} could not pull it. See the error there.")
