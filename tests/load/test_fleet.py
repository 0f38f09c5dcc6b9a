"""Loads by real processes, while the registry hiccups and sources are full."""

import contextlib
import logging
import re
import signal
import time

import pytest

import modelexpress as mx
from modelexpress.load import status
from modelexpress.pull.find import Finder
from modelexpress.registry.client.connection import for_commands
from modelexpress.registry.client.trust import Trust
from modelexpress.serve import leases
from modelexpress.swarm.claim import LEASE_SECONDS
from tests.support.processes import finish_all, wait_until
from tests.support.servers import Forwarder
from tests.support.workers import IDENTITY, Worker, listed_loads, random_weights


def cold_start(spawn, tmp_path, owner_address=None, **settings):
    """An owner that reads storage until the file `done` exists, and two replicas that wait for it."""
    owner = spawn(Worker, transport="tcp", **({"server_address": owner_address} if owner_address else {}))
    waiters = [spawn(Worker, transport="tcp", **settings) for _ in range(2)]
    owner.begin("load", 1, storage_seconds=120, note=tmp_path / "reads", until=tmp_path / "done")
    wait_until((tmp_path / "reads").exists)
    for waiter in waiters:
        waiter.begin("load", 1, note=tmp_path / "reads")
    wait_until(lambda: sum(bool(load["upstreams"]) for load in listed_loads()) == 2)
    return [owner, *waiters]


@pytest.mark.parametrize("hiccup", ["frozen", "down", "out of the owner's reach"])
@pytest.mark.slow
def test_a_live_owner_keeps_its_claim_while_the_registry_is(registry, start_registry, spawn, stack, tmp_path, hiccup):
    route = stack.enter_context(contextlib.closing(Forwarder([registry.port])))
    fleet = cold_start(spawn, tmp_path, route.address, registry_timeout=6)
    begin, end = {
        "frozen": [lambda n=n: registry.signal(n) for n in (signal.SIGSTOP, signal.SIGCONT)],
        "down": (registry.kill, lambda: start_registry(port=registry.port)),
        "out of the owner's reach": (route.flowing.clear, route.flowing.set),
    }[hiccup]
    begin()
    time.sleep(LEASE_SECONDS + 3)  # Longer than the claim's lease, and than the waiters' patience with the registry.
    end()
    wait_until(lambda: len(listed_loads()) == 3, 30)
    (tmp_path / "done").touch()
    assert [report.origin for report in finish_all(fleet)] == ["storage", "peer", "peer"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_load_just_after_a_restart_of_the_registry_finds_the_source(registry, start_registry, spawn, ending):
    source, target = (spawn(Worker, transport="tcp", heartbeat_interval_secs=60) for _ in range(2))
    finish_all([source.begin("share", 1), target])
    source.signal(signal.SIGSTOP)  # So that the load surely asks first.
    registry.signal(ending)
    registry.process.join()
    start_registry(port=registry.port)
    target.begin("load", 1)
    wait_until(listed_loads)
    source.signal(signal.SIGCONT)
    assert target.finish().origin == "peer"


@pytest.mark.slow
def test_a_load_that_begins_in_an_outage_waits_for_the_registry(registry, spawn):
    source, target = (spawn(Worker, transport="tcp", registry_timeout=30) for _ in range(2))
    finish_all([source.begin("share", 1), target])
    registry.signal(signal.SIGSTOP)
    target.begin("load", 1)
    time.sleep(6)  # A small model would have been read from storage by now.
    registry.signal(signal.SIGCONT)
    assert target.finish().origin == "peer"


@pytest.mark.slow
def test_of_waiters_that_give_up_only_one_reads_storage(registry, spawn, tmp_path):
    _, *waiters = cold_start(spawn, tmp_path, wait_timeout=4)
    pulled, stored = sorted(finish_all(waiters), key=lambda report: report.origin)
    assert (pulled.origin, stored.origin) == ("peer", "storage") and "MX_WAIT_TIMEOUT" in stored.reason


def test_a_replica_that_must_not_read_storage_fails_and_says_why(registry, new_peer):
    with pytest.raises(mx.LoadError, match=r"MX_REQUIRE_PEERS .* no source has this id"):
        new_peer(require_peers=True).load(IDENTITY, 0, random_weights(0), fallback=pytest.fail)
    with pytest.raises(mx.LoadError, match=r"MX_REQUIRE_PEERS .* MX_SERVER_ADDRESS is not set"):
        new_peer(require_peers=True, server_address="").load(IDENTITY, 0, random_weights(0), fallback=pytest.fail)


def test_a_replica_that_must_not_read_storage_waits_for_one_that_may(registry, spawn, tmp_path):
    fleet = cold_start(spawn, tmp_path, require_peers=True)
    (tmp_path / "done").touch()
    assert [report.origin for report in finish_all(fleet)] == ["storage", "peer", "peer"]


@pytest.fixture
def full_source(registry, new_peer, stack):
    """The leases of all the readers that a source takes, and what ends them."""
    new_peer(transport="tcp", stall_timeout=1).share(IDENTITY, 0, random_weights(1))
    settings, held = mx.Settings(), stack.enter_context(contextlib.ExitStack())
    (source,) = Finder(
        stack.enter_context(contextlib.closing(for_commands(settings))), IDENTITY, 0, Trust(settings)
    ).find()
    return [held.enter_context(source.lease()) for _ in range(leases.MOST_LEASES)], held


def test_a_source_that_is_full_of_idle_readers_is_given_up_by_name(full_source, new_peer):
    report = new_peer(transport="tcp").load(IDENTITY, 0, random_weights(0), fallback=lambda: None)
    assert report.origin == "storage" and "its limit of 32 readers" in report.reason


@pytest.mark.slow
def test_a_reader_queues_for_as_long_as_a_full_source_is_being_read(full_source, spawn):
    (lease, *_), held = full_source
    target = spawn(Worker, transport="tcp", stall_timeout=0.3).begin("load", 1)
    # Three pulls would have starved by then.
    wait_until(lambda: lease.report("tcp", 0) or any(load["seconds"] > 3 for load in listed_loads()), 30)
    held.close()
    assert target.finish().origin == "peer"


def test_a_long_load_logs_its_progress_and_then_its_sources_and_whole_time(
    registry, spawn, new_peer, tmp_path, caplog, monkeypatch
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(status, "_FIRST_LOG_SECONDS", 0)
    monkeypatch.setattr(status, "_LOG_SECONDS", 1)
    owner = spawn(Worker, transport="tcp", max_upload_rate="2MB/s")
    owner.begin("load", 1, storage_seconds=60, note=tmp_path / "reads", until=tmp_path / "done")
    wait_until((tmp_path / "reads").exists)

    def end_the_wait(record):
        if "so far" in record.getMessage():
            (tmp_path / "done").touch()
        return True

    monkeypatch.setattr(status.log, "filters", [end_the_wait])
    report = new_peer(transport="tcp").load(IDENTITY, 0, random_weights(0))
    (source,) = report.bytes_by_source
    assert re.search(r"pulling from 1 worker\(s\), \d+% of 6.29 MB after \d+ s, \d+ s left", caplog.text)
    assert f"seconds={report.seconds:.2f} " in caplog.messages[-1] and f"{source} 6.29 MB" in caplog.messages[-1]
    assert report.seconds > report.transfer_seconds + 0.5
