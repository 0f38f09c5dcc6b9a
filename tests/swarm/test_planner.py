"""The planner and the membership, with no clock and no network."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.simulator import Fleet
from modelexpress.swarm.members import MOST_READERS, MOST_UPSTREAMS, Member, SwarmMembers
from modelexpress.swarm.planner import Planner

ALL = (1 << 4096) - 1


@given(st.integers(0, 70), st.randoms(use_true_random=False))
def test_no_piece_is_read_twice_at_once_or_from_one_who_lacks_it_and_all_arrive(count, chance):
    planner, has, in_flight, verified, now = Planner(count, seed=0), {}, {}, set(), 0.0

    def take(name):
        for piece in planner.take(name, now):
            assert has[name] >> piece & 1 and piece not in in_flight and piece not in verified
            in_flight[piece] = name

    def deliver(piece):
        planner.verified(in_flight.pop(piece), [piece], now)
        verified.add(piece)

    def announce(name, pieces):
        if name not in has:
            planner.add(name, lanes=2)
        has[name] = has.get(name, 0) | pieces
        planner.update(name, has[name], reader_index=chance.randrange(3), reader_count=3)

    for _ in range(60):
        now += chance.random() / 1000
        name, action = chance.choice("abc"), chance.randrange(6)
        if action == 0:
            announce(name, chance.choice([ALL, chance.getrandbits(70)]))
        elif action == 1 and has.pop(name, None) is not None:
            planner.remove(name)
            in_flight = {piece: owner for piece, owner in in_flight.items() if owner != name}
        elif action < 4 and name in has:
            take(name)
        elif in_flight:
            deliver(chance.choice(sorted(in_flight)))

    announce("whole", ALL)
    for _ in range(count):
        for name in has:
            take(name)
        for piece in list(in_flight):
            deliver(piece)
    assert planner.complete and verified == set(range(count))


def drain(speeds, count, pace=0):
    """Pulls from whole copies that take 1/speed for each piece. Returns the time, and the pieces from each."""
    planner, queues, delivered, now = Planner(count, seed=0), {name: [] for name in speeds}, dict.fromkeys(speeds, 0), 0
    for name in speeds:
        planner.add(name, lanes=1)
        planner.update(name, ALL, pace=pace)
    while not planner.complete:
        for name, queue in queues.items():
            for piece in planner.take(name, now):
                queue.append((max(now, queue[-1][0] if queue else 0) + 1 / speeds[name], piece))
            while queue and queue[0][0] <= now:
                planner.verified(name, [queue.pop(0)[1]], now)
                delivered[name] += 1
        now += 0.001
    return now, delivered


def test_sources_are_used_by_their_speed():
    seconds, delivered = drain({"fast": 100, "slow": 25}, 1000)
    assert 3.4 < delivered["fast"] / delivered["slow"] < 4.4 and seconds < 1.25 * 1000 / 125


def test_the_last_pieces_do_not_wait_for_a_crawling_source():
    assert drain({"fast": 100, "crawling": 0.5}, 220)[0] < 3


def test_a_pace_is_kept():
    assert 1.8 < drain({"capped": 1000}, 200, pace=100)[0] < 2.2


@pytest.mark.slow
@pytest.mark.parametrize(("options", "limit"), [({}, 1.15), ({"slow_every": 10}, 1.4)])
def test_a_simulated_fleet_loads_in_about_the_time_of_one_copy(options, limit):
    """In simulated time, so the result is the same on any machine."""
    size = {"nbytes": 1e9, "speed": 2e9}
    assert Fleet(12, **size, **options).run() < limit * Fleet(1, **size).run()


def join(membership, name, now=0, avoid=(), **fields):
    membership.update(Member(name, endpoint=name, **fields))
    return [] if fields.get("complete") else [member.worker_id for member in membership.assign(name, avoid, now)]


def test_no_worker_gets_too_many_readers_or_upstreams_and_none_is_left_out():
    membership, upstreams = SwarmMembers(seed=0), {str(n): frozenset() for n in range(100)}
    join(membership, "source", complete=True)
    for _ in range(4):
        for name in upstreams:
            upstreams[name] |= set(join(membership, name, upstreams=upstreams[name]))
    assert {len(names) for names in upstreams.values()} == {MOST_UPSTREAMS}
    readers = [sum(name in names for names in upstreams.values()) for name in ["source", *upstreams]]
    assert readers[0] == max(readers) == MOST_READERS and min(readers) >= MOST_UPSTREAMS - 2


def test_the_same_host_comes_first_then_the_most_labels_in_common():
    membership = SwarmMembers(seed=0)
    places = {"far": "1 b 9", "zone": "2 a 8", "host": "0 x x", "rack": "3 a 7"}
    for name, place in places.items():
        join(membership, name, complete=True, place=dict(zip(("host", "zone", "rack"), place.split(), strict=True)))
    assert join(membership, "reader", place={"host": "0", "zone": "a", "rack": "7"}) == ["host", "rack", "zone", "far"]


def test_a_reported_source_is_a_last_resort_for_a_while():
    membership = SwarmMembers(seed=0)
    for name in ("bad", "good"):
        join(membership, name, complete=True)
    membership.report("bad", now=0)
    for options, expected in [({}, ["good"]), ({"avoid": ["good"]}, ["bad"]), ({"now": 61}, ["bad", "good"])]:
        assert sorted(join(membership, "reader", **options)) == expected


def test_a_peer_on_the_same_host_is_found_in_a_large_swarm():
    membership = SwarmMembers(seed=0)
    for number in range(1000):
        membership.update(Member(str(number), endpoint="e", place={"host": str(number)}))
    assert join(membership, "reader", place={"host": "777"})[0] == "777"


def test_a_silent_readers_slot_comes_free():
    membership = SwarmMembers(seed=0)
    join(membership, "source", complete=True)
    for number in range(MOST_READERS):
        join(membership, str(number), expires=5)
    assert "source" not in join(membership, "late")
    membership.expire(now=6)
    assert join(membership, "late") == ["source"]
