"""The vote that vLLM's and SGLang's ranks take, on a real Gloo group."""

import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from modelexpress.load.vote import Ballot, Verdict, vote
from tests.support.processes import RemoteError, finish_all

GROUP_SECONDS = 1


class Voter:
    def __init__(self, rank, rendezvous):
        dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=60), 2, rank)
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=GROUP_SECONDS))

    def vote(self, text, after=0):
        time.sleep(after)
        return vote([dist.group.WORLD], Ballot(Verdict.GO, text)).text


@pytest.fixture
def voters(spawn, tmp_path):
    finish_all(voters := [spawn(Voter, rank, tmp_path / "store") for rank in range(2)])
    return voters


def test_a_rank_may_take_longer_than_its_groups_timeout(voters):
    assert finish_all([voters[0].begin("vote", "a"), voters[1].begin("vote", "b", 2 * GROUP_SECONDS)]) == ["b", "b"]


def test_a_rank_that_dies_ends_the_vote(voters):
    voters[0].begin("vote", "a")
    voters[1].kill()
    with pytest.raises(RemoteError, match="RuntimeError"):
        voters[0].finish(30)
