"""NeMo-RL's checkpoint engine, for `refit_transport`. It needs no base class, so NeMo-RL is not imported."""

import contextlib
import secrets
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from typing import Any

import torch

from modelexpress.engines.process import process
from modelexpress.errors import RefitError, SettingsError
from modelexpress.frameworks.live_model import DroppedWrites, allow_generating, refuse_to_generate
from modelexpress.model.device.accelerator import device_in_use
from modelexpress.refit import names
from modelexpress.refit.receiver.receiver import Receiver, Tensors
from modelexpress.refit.run.run import Run
from modelexpress.refit.slices import Slice
from modelexpress.refit.trainer.trainer import Trainer
from modelexpress.serve.worker import Worker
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
        self._kept: list[str] = []  # The parameters that NeMo-RL's loading leaves as they are.
        self._trainer: Trainer | None = None
        self._rollout: tuple[Receiver, _Vote, _Vote] | None = None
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
        run, worker = self._join(metadata), Worker(self._settings, device_in_use())
        self._owned.callback(worker.close)
        receiver = Receiver(run, worker)
        self._owned.callback(receiver.close)
        # Each step has its own votes, since a rank may still be counting the first when another casts its second.
        pulled, installed = (
            self._owned.enter_context(
                contextlib.closing(_Vote(self._session, step, rollout_rank, rollout_world_size, worker))
            )
            for step in ("pull", "install")
        )
        self._rollout = receiver, pulled, installed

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
        (receiver, pulled, installed), name = self._rollout, self._next_version()
        with installed.on(name, f"this rank will not generate from version {name}"), self._keeping_up(receiver.run):
            with (
                pulled.on(name, f"version {name} was not installed"),
                receiver.run.hold_version(name, is_awaited=False),
            ):
                version = receiver.run.find(name, expected=True)
                if not receiver.is_planned(version):
                    with (
                        _reloading(will_share=False),
                        receiver.planning(version) as stand_ins,
                        DroppedWrites() as writes,
                    ):
                        for batch in self._batches(stand_ins):
                            yield batch
                        self._kept = writes.unwritten(process.versions.model) if process.versions else []
                receiver.pull(version)
            refuse_to_generate(f"not every rank has installed version {name}")
            with _reloading(will_share=not self._kept), receiver.tensors() as tensors:
                for batch in self._batches(tensors):
                    yield batch
        allow_generating()
        if process.versions:
            process.version = version.publication
            process.versions.share(process.worker(self._settings), version.publication, self._kept)

    @contextlib.contextmanager
    def _keeping_up(self, run: Run) -> Iterator[None]:
        """If NeMo-RL has left out a call on this side, the version that we ask for is the policy's last one, and
        not the one that it is sending now."""
        try:
            yield
        finally:
            status = run.leaders_status()
            session, _, count = (status.upcoming or status.version if status else "").partition("-")
            ours, self._refits = self._refits, max(self._refits, int(count) if session == self._session else 0)
        if self._refits > ours:
            raise RefitError(f"the policy is at refit {self._refits}, and this rank was at {ours}. Refit again.")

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


def _reloading(*, will_share: bool) -> contextlib.AbstractContextManager[None]:
    return process.versions.reloading(will_share=will_share) if process.versions else contextlib.nullcontext()


class _Vote:
    """Rollout replicas share no process group. A version is visible only once all of a run's ranks have published
    it, so they vote in a run of their own: each publishes one tensor, whose name is its vote."""

    def __init__(self, session: str, step: str, rank: int, world_size: int, worker: Worker) -> None:
        run, self._step = f"nemo-rl-{session}/{step}-votes", step
        self._ballots = Run(run, worker, role="rollout")
        self._voter = Trainer(run, rank, world_size, worker.settings.model_copy(update={"transport": "tcp"}))

    def close(self) -> None:
        self._voter.close()

    @contextlib.contextmanager
    def on(self, version: str, refusal: str) -> Iterator[None]:
        """Ends without an error only if it has done so on every rank."""
        outcome, voter, step = "failed", self._voter, self._step
        try:
            yield
            outcome = "done"
        finally:
            voter.publish(version, {f"{voter.rank} {outcome}": Slice(torch.zeros(1, device="cpu"), [0], [1])})
        try:
            votes = self._ballots.find(version, expected=True).catalog.forms
        except RefitError as error:
            raise RefitError(f"{refusal}, since not every rank is known to have finished its {step}: {error}") from None
        if failed := [rank for rank in range(voter.world_size) if f"{rank} done" not in votes]:
            raise RefitError(
                f"{refusal}, since rollout rank {ranges(failed)} could not {step} it. See the error there."
            )
