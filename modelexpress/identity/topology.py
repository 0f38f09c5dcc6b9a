"""How a replica's parallel sizes divide a model into shards."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from modelexpress import limits
from modelexpress.errors import IdentityError
from modelexpress.identity.source import SourceIdentity, is_index


class Position(NamedTuple):
    """A worker's rank in each parallel group, from the slowest-changing to the fastest."""

    dp: int = 0
    pp: int = 0
    pcp: int = 0
    tp: int = 0


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Decode context parallelism is absent because it reuses workers instead of adding any."""

    tp: int
    pp: int
    dp: int
    pcp: int
    moe: bool
    expert_parallel: bool

    def __post_init__(self) -> None:
        for name, size in zip(Position._fields, self._sizes, strict=True):
            if not is_index(size) or size == 0:
                raise IdentityError(f"the {name} size must be a whole number of 1 or more, not {size!r}")

    @property
    def _sizes(self) -> Position:
        return Position(self.dp, self.pp, self.pcp, self.tp)

    @property
    def ep(self) -> int:
        return self.tp * self.dp * self.pcp if self.expert_parallel else 1

    @property
    def extra_parameters(self) -> dict[str, str]:
        """An MoE model spreads its experts over dp and pcp even with EP off. A dense one only copies itself."""
        if not self.moe:
            return {}
        return {"data_parallel_size": str(self.dp), "prefill_context_parallel_size": str(self.pcp)}

    def positions(self) -> list[Position]:
        return [Position(*ranks) for ranks in product(*map(range, self._sizes))]

    def worker_rank(self, at: Position) -> int:
        """The shard's coordinate. Workers that hold the same bytes get the same one."""
        if not all(0 <= rank < size for rank, size in zip(at, self._sizes, strict=True)):
            raise IdentityError(f"{at} is outside the configured sizes {tuple(self._sizes)}")
        if not self.moe:
            return at.pp * self.tp + at.tp
        return ((at.dp * self.pp + at.pp) * self.pcp + at.pcp) * self.tp + at.tp

    def describe(self, at: Position) -> str:
        """For example "dp 1/2, tp 0/2, ep 2/4"."""
        axes = ["dp", "pp", "pcp", "tp"] if self.moe else ["pp", "tp"]
        parts = [(axis, getattr(at, axis), getattr(self, axis)) for axis in axes]
        parts.append(("ep", (at.dp * self.pcp + at.pcp) * self.tp + at.tp, self.ep))
        return shard_text(parts)


def shard_text(axes: Iterable[tuple[str, int, int]]) -> str:
    """Each axis comes with the worker's rank on it and its size."""
    return ", ".join(f"{axis} {rank}/{size}" for axis, rank, size in axes if size > 1) or "whole model"


def size_of(identity: SourceIdentity, name: str) -> int:
    """A parallel size among the extra parameters, which any client may have written."""
    size = identity.extra_parameters.get(name, "")
    return max(int(size), 1) if size.isdecimal() and len(size) < 10 else 1


def expected_ranks(identity: SourceIdentity) -> list[int]:
    """The worker ranks that a whole replica publishes, by the rule of `Topology.worker_rank`."""
    extras = identity.extra_parameters
    dp, pcp = size_of(identity, "data_parallel_size"), size_of(identity, "prefill_context_parallel_size")
    pp, tp = identity.pipeline_parallel_size or 1, identity.tensor_parallel_size or 1
    ranks = range(min(dp * pp * pcp * tp, limits.RECORDS))
    # Only the last pipeline stage loads a draft model.
    return [rank for rank in ranks if extras.get("role") != "draft" or rank // (pcp * tp) % pp == pp - 1]
