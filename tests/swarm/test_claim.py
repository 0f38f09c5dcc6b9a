"""The storage claim, from both sides, with an injected clock."""

import pytest

from modelexpress.errors import TokenError
from modelexpress.load.activity import Activity, Usage
from modelexpress.swarm.claim import LEASE_SECONDS, Claim
from modelexpress.swarm.recovery import Recovery
from modelexpress.swarm.waiter import Next, Waiter
from modelexpress.wire.swarm_pb2 import ClaimRequest
from tests.support.schedules import Fleet, check


def ask(claim, owner, now, recovering=False, **fields):
    return claim.answer(ClaimRequest(owner=owner, **fields), now, recovering=recovering)


def test_one_of_many_takes_over_a_claim_that_is_not_renewed():
    claim, late = Claim(), 2 * LEASE_SECONDS
    assert [ask(claim, name, 0).owner for name in "abc"] == ["a"] * 3
    assert ask(claim, "a", LEASE_SECONDS - 1).owner == "a"
    assert not ask(claim, "b", LEASE_SECONDS + 1, waiting_for="a").lapsed
    assert ask(claim, "b", late, waiting_for="a").lapsed
    assert ask(claim, "watcher", late, action="WATCH", take_over="a").owner == "a"
    assert [ask(claim, name, late, waiting_for="a", take_over="a").owner for name in "cba"] == ["c"] * 3


def test_the_end_of_a_claim_sends_waiters_to_look_and_an_abandoned_one_is_not_passed_on():
    claim = Claim()
    ask(claim, "a", 0)
    ask(claim, "b", 1, action="RELEASE")
    assert ask(claim, "b", 1, waiting_for="a").owner == "a"
    ask(claim, "a", 1, action="RELEASE")
    assert ask(claim, "b", 2, waiting_for="a").owner == ""
    assert ask(claim, "b", 2).owner == "b"
    ask(claim, "b", 3, action="ABANDON")
    assert [ask(claim, "c", now).owner for now in (4, 64)] == ["", "c"]


def test_a_restarted_registry_learns_the_owner_from_a_waiter_and_the_owner_corrects_it():
    claim = Claim()
    answer = ask(claim, "b", 100, recovering=True, waiting_for="a")
    assert answer.owner == "a" and not answer.lapsed
    assert ask(claim, "c", 101, recovering=True, waiting_for="c").owner == "c"


def test_a_pause_starts_a_recovery_that_is_longer_for_a_large_model():
    now = [0]
    recovery, seen = Recovery(lambda: now[0]), []
    for now[0] in [1, 2, *range(10, 30)]:
        seen.append((recovery.is_under_way(), recovery.is_under_way(is_large=True)))
    assert seen == [(False, False)] * 2 + [(True, True)] * 3 + [(False, True)] * 14 + [(False, False)] * 3


def test_a_waiter_that_the_registry_refuses_waits_for_as_long_as_the_holder_works():
    def refuse(request):
        raise TokenError("one registry replica has yet to get the new token")

    at_work = {"a"}
    waiter = Waiter(ClaimRequest(owner="b", waiting_for="a"), refuse, at_work.__contains__, lambda: 0, patience=30)
    assert waiter.step() == Next.WAIT
    at_work.clear()
    with pytest.raises(TokenError):
        waiter.step()


def test_twenty_waiters_sit_out_a_load_of_fifteen_minutes():
    fleet = Fleet(seed=0, workers=21, faults=[], storage_seconds=15 * 60).run()
    assert fleet.storage_reads == 1 and fleet.now > 15 * 60


def test_each_time_that_the_wait_limit_passes_one_waiter_takes_over():
    assert Fleet(seed=0, workers=21, faults=[], storage_seconds=400, wait_limit=300).run().storage_reads == 2


@pytest.mark.slow
def test_seeded_fault_schedules():
    assert sum(map(check, range(100))) > 100


def test_the_schedules_notice_a_registry_that_does_not_recover(monkeypatch):
    monkeypatch.setattr(Recovery, "is_under_way", lambda self, is_large=False: False)
    with pytest.raises(AssertionError, match="storage reads"):
        sum(map(check, range(1000)))


@pytest.mark.parametrize(
    ("each_second", "minutes"),
    [
        (Usage(0, 1 << 20, 0, 0), 60),
        (Usage(0.5, 0, 0, 1 << 20), 60),
        (Usage(1, 0, 0, 0), 20.5),
        (Usage(0, 0, 0, 1 << 20), 0.5),
        (Usage(0.01, 100, 100, 100), 0.5),
    ],
    ids=["reading", "streaming", "spinning", "another process receives", "idle"],
)
def test_how_long_a_load_counts_as_at_work(each_second, minutes):
    activity = Activity(Usage(0, 0, 0, 0), 0, patience=30)
    at_work = sum(activity.is_at_work(Usage(*(now * n for n in each_second)), now) for now in range(1, 3601))
    assert at_work == pytest.approx(60 * minutes, abs=2)
