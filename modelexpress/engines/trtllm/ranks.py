"""The ranks of a replica, reached through the engine's own communicator: MPI, or torch.distributed under Ray."""

from collections.abc import Callable
from typing import Any

from modelexpress.engines.boundary import attempt
from modelexpress.engines.trtllm import private
from modelexpress.engines.trtllm.identity import TRTLLM
from modelexpress.engines.trtllm.request import Request
from modelexpress.errors import IdentityError, ModelExpressError
from modelexpress.load.vote import Ballot, Verdict


class Ranks:
    def __init__(self, request: Request) -> None:
        # This says why peers are off. Each cause holds on every rank alike, so no rank is left waiting for a vote.
        self.obstacle: ModelExpressError | None = None
        self.is_leader = True
        self.gather: Callable[[Any], list[Any]] = lambda value: [value]
        try:
            attempt(lambda: self._connect(request))
        except ModelExpressError as error:
            self.obstacle = error

    @TRTLLM.requiring_fields()
    def _connect(self, request: Request) -> None:
        # With this format only the ranks that write the weights call us, so a vote would hang.
        if request.llm_args.load_format.name == "GMS":
            raise IdentityError("the GPU Memory Service owns these weights, so they are not shared")
        self.is_leader = request.mapping.rank == 0
        if request.mapping.world_size > 1:
            self.gather = private.COMMUNICATOR.imported().get(request.mapping).allgather

    def vote(self, ballot: Ballot) -> Ballot:
        """Every rank gets the gravest ballot, and of those the greatest text."""
        verdict, text = max(self.gather((int(ballot.verdict), ballot.text)))
        return Ballot(Verdict(verdict), text)
