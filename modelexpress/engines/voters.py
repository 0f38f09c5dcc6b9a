"""The ranks of an engine's replica, as they vote on the steps of a load or an update."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from modelexpress.engines.boundary import attempt
from modelexpress.load.vote import Ballot, gather, vote_in_time

T = TypeVar("T")


class Voters:
    def __init__(self, coordinators: Iterable[Any], timeout: float | None = None) -> None:
        """vLLM and SGLang both keep a group of ranks in such a coordinator. Together they must connect all ranks."""
        coordinators = list(coordinators)
        self.is_leader = not any(group.rank_in_group for group in coordinators)
        self._groups, self._timeout = [group.cpu_group for group in coordinators if group.world_size > 1], timeout

    def vote(self, ballot: Ballot) -> Ballot:
        return vote_in_time(self._groups, ballot, self._timeout)

    def gather(self, data: bytes) -> list[bytes]:
        return gather(self._groups, data)

    def attempt(self, step: Callable[[], T]) -> T:
        return attempt(step)
