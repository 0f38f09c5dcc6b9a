"""The result of planning."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Rank:
    worker_rank: int  # Equal exactly for interchangeable ranks.
    shard: str
    coordinates: Mapping[str, int]
    experts: tuple[int, ...] | None  # Of each MoE layer that it holds. None for a dense or an unknown model.
    bytes: int | None = None  # Of its weights. None if the model's sizes are unknown.
    environment: Mapping[str, str] = field(default_factory=dict)  # Besides the plan's.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One replica of an engine. If a launcher starts several kinds, this is the first, and `groups` has them all."""

    tp: int
    pp: int
    dp: int
    pcp: int
    ep: int
    engine: str
    model: str
    ranks: tuple[Rank, ...]  # In the engine's world-rank order.
    flags: tuple[str, ...]
    bytes_basis: str = ""  # What the ranks' bytes were worked out from, or why they are unknown.
    suggested_flags: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    replicas: int | None = None  # How many the launcher starts, if its settings say.
    notes: tuple[str, ...] = ()
    name: str = ""
    groups: tuple["Plan", ...] = ()

    @property
    def interchangeable(self) -> list[list[int]]:
        """Each set of two or more ranks that hold the same shard."""
        holders: dict[int, list[int]] = {}
        for index, rank in enumerate(self.ranks):
            holders.setdefault(rank.worker_rank, []).append(index)
        return [indexes for indexes in holders.values() if len(indexes) > 1]
