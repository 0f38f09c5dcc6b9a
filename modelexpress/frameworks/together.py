"""Keeps a framework's training ranks on one path."""

from collections.abc import Callable, Sequence

import torch.distributed as dist

from modelexpress.engines.boundary import attempt
from modelexpress.errors import ModelExpressError, RefitError
from modelexpress.load.vote import Ballot, Verdict, vote


def together(groups: Sequence[dist.ProcessGroup], step: Callable[[], object]) -> None:
    """Returns once `step` has ended on every rank, and raises on all if it failed on one, since a rank that left
    alone would keep the others waiting in the framework's next collective. A lone process gives no groups."""
    ours = Ballot(Verdict.GO)
    try:
        attempt(step)
    except ModelExpressError as error:
        ours = Ballot(Verdict.STOP, f"training rank {dist.get_rank() if groups else 0}: {error}")
    if (outcome := vote(groups, ours)).verdict != Verdict.GO:
        raise RefitError(ours.text or outcome.text)
