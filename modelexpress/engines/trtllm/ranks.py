"""The ranks of a replica, reached through the engine's own communicator: MPI, or torch.distributed under Ray."""

from collections.abc import Callable
from typing import Any

from modelexpress.engines.boundary import attempt
from modelexpress.engines.trtllm.identity import lacking
from modelexpress.engines.trtllm.request import Request
from modelexpress.errors import IdentityError, ModelExpressError
from modelexpress.load.vote import Ballot, Verdict


class Ranks:
    def __init__(self, request: Request) -> None:
        # Why peers are off. Its causes hold on every rank alike, so then none of them votes.
        self.obstacle: ModelExpressError | None = None
        self.is_leader = True
        self.gather: Callable[[Any], list[Any]] = lambda value: [value]
        try:
            attempt(lambda: self._connect(request))
        except ModelExpressError as error:
            self.obstacle = error

    def _connect(self, request: Request) -> None:
        try:
            # Only those ranks that happen to be its writers get here, so a vote would hang.
            if request.llm_args.load_format.name == "GMS":
                raise IdentityError("the GPU Memory Service owns these weights, so they are not shared")
            self.is_leader = request.mapping.rank == 0
            if request.mapping.world_size > 1:
                from tensorrt_llm._torch.distributed.communicator import Distributed

                self.gather = Distributed.get(request.mapping).allgather
        except (AttributeError, ImportError) as error:
            raise lacking(error) from None

    def vote(self, ballot: Ballot) -> Ballot:
        """Every rank gets the gravest ballot, and of those the greatest text."""
        verdict, text = max(self.gather((int(ballot.verdict), ballot.text)))
        return Ballot(Verdict(verdict), text)
