"""What a load needs of the model that it fills, and how the ranks of a replica take each step together."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from modelexpress.errors import LoadError, ModelExpressError, NoSourceError
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.family.files import Files
from modelexpress.load.status import StartLimit
from modelexpress.load.vote import Ballot, Verdict
from modelexpress.model.weights import Weights
from modelexpress.parts.description import Description
from modelexpress.parts.feed import Feed
from modelexpress.parts.slices import Form
from modelexpress.serve.worker import Worker

T = TypeVar("T")


class Voter(Protocol):
    def vote(self, ballot: Ballot) -> Ballot: ...

    def attempt(self, step: Callable[[], T]) -> T:
        """Runs a step that may fail only with one of our errors."""


class FamilyTarget(Protocol):
    """A model that can share with other layouts."""

    def prepare_parts(self, feed: Feed) -> tuple[Weights, Description]:
        """Takes the place of `Target.prepare`."""

    def describe_loaded(self, weights: Weights) -> Description | None:
        """After a storage load. None if it was not followed."""

    def open_files(self, forms: Mapping[str, Form]) -> Files: ...

    def require_same_checkpoint(self) -> None: ...


class Target(Voter, Protocol):
    """The model that a load fills."""

    is_leader: bool  # One rank of the replica speaks for it.
    start_limit: StartLimit | None

    @property
    def family(self) -> FamilyTarget | None: ...

    @property
    def can_read_storage(self) -> bool: ...

    def identify(self) -> tuple[Worker, SourceIdentity, int]:
        """Raises if peers are off, or if these weights cannot be named or must not be shared."""

    def claim_scope(self, *, was_refused: bool) -> str:
        """Replicas with equal ids and scopes wait for each other."""

    def prepare(self, hints: Mapping[str, str]) -> Weights:
        """The memory to fill, built as the source with these hints built its own."""

    def adopt(self) -> None:
        """After a pull: rebuilds what cannot be sent, without rewriting any pulled byte."""

    def discard(self) -> None:
        """Undoes `prepare` and the pull, however far they got."""

    def read_storage(self, reason: str, *, to_share: bool) -> None: ...

    def discover_loaded(self) -> Weights: ...

    def hints(self) -> Mapping[str, str]: ...

    def describe(self) -> tuple[str, str]:
        """The shard and the experts held, for people."""


class Agreement:
    def __init__(self, target: Voter, failure: str = "cannot load from peers") -> None:
        self._target, self._failure = target, failure

    def on(self, step: Callable[[], T]) -> T:
        """Runs a step, then raises on every rank if it failed on any."""
        results, own = self._try(step)
        self._raise_unless_go(own, self._target.vote(own))
        return results[0]

    def on_text(self, step: Callable[[], str]) -> str:
        results, own = self._try(step)
        outcome = self._target.vote(Ballot(Verdict.GO, results[0]) if results else own)
        self._raise_unless_go(own, outcome)
        return outcome.text

    def any_rank(self, holds: bool) -> bool:
        return bool(self._target.vote(Ballot(Verdict.GO, "yes" if holds else "")).text)

    def _try(self, step: Callable[[], T]) -> tuple[list[T], Ballot]:
        try:
            return [self._target.attempt(step)], Ballot(Verdict.GO)
        except ModelExpressError as error:
            verdict = Verdict.NO_SOURCE if isinstance(error, NoSourceError) else Verdict.STOP
            return [], Ballot(verdict, str(error), error.kind)

    def _raise_unless_go(self, own: Ballot, outcome: Ballot) -> None:
        if outcome.verdict != Verdict.GO:
            others = f"another rank of this replica {self._failure}: {outcome.text}"
            reason, kind = (own.text, own.kind) if own.verdict == outcome.verdict else (others, "other_rank")
            raise (NoSourceError if outcome.verdict == Verdict.NO_SOURCE else LoadError)(reason, kind=kind)
