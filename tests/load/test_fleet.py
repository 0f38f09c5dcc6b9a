"""Loads by real processes, while the registry hiccups and sources are full."""

import contextlib
import logging
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import modelexpress as mx
from modelexpress.load import from_peers, status, storage_claim
from modelexpress.pull.find import Finder
from modelexpress.registry.client.connection import for_commands
from modelexpress.registry.client.trust import Trust
from modelexpress.serve import leases
from modelexpress.swarm.claim import LEASE_SECONDS
from modelexpress.swarm.waiter import Waiter
from tests.support.hooks import note_waits, wait_for_waits
from tests.support.processes import finish_all, wait_until
from tests.support.servers import Forwarder
from tests.support.workers import IDENTITY, Worker, count_waiters, listed_loads, random_weights


def cold_start(spawn, tmp_path, owner_address=None, prepare=note_waits, **settings):
    """An owner that reads storage until the file `done` exists, and two replicas that wait for it."""
    owner = spawn(Worker, transport="tcp", **({"server_address": owner_address} if owner_address else {}))
    waiters = [spawn(Worker, transport="tcp", **settings) for _ in range(2)]
    owner.begin("load", 1, storage_seconds=120, note=tmp_path / "reads", until=tmp_path / "done")
    wait_until((tmp_path / "reads").exists)
    for waiter in waiters:
        waiter.run(prepare, tmp_path)
        waiter.begin("load", 1, note=tmp_path / "reads")
    wait_until(lambda: count_waiters() == 2)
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
    # Longer than the claim's lease, and than the waiters' patience with the registry.
    wait_for_waits(tmp_path, replicas=2, lasting=LEASE_SECONDS + 2)
    end()
    wait_until(lambda: len(listed_loads()) == 3, 30)
    (tmp_path / "done").touch()
    assert [report.origin for report in finish_all(fleet)] == ["storage", "peer", "peer"]


@pytest.mark.slow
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


def ask_briefly(worker):
    storage_claim._LONGEST_CALL_SECONDS = 0.5


@pytest.mark.slow
def test_a_load_that_begins_in_an_outage_waits_for_the_registry(registry, spawn, tmp_path):
    source, target = (spawn(Worker, transport="tcp", registry_timeout=30) for _ in range(2))
    finish_all([source.begin("share", 1), target])
    target.run(ask_briefly)
    target.run(note_waits, tmp_path)
    registry.signal(signal.SIGSTOP)
    target.begin("load", 1)
    wait_for_waits(tmp_path, count=2)  # Without the setting, a small model is read from storage after the first call.
    registry.signal(signal.SIGCONT)
    assert target.finish().origin == "peer"


@pytest.mark.slow
@pytest.mark.parametrize("code", [grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN])
def test_a_call_that_a_proxy_breaks_off_is_repeated(registry, new_peer, stack, code):
    """The proxy is a stand-in. It fails its first call with the status that gRPC gives a reset stream."""
    new_peer(transport="tcp").share(IDENTITY, 0, random_weights(1))
    channel, failures = stack.enter_context(grpc.insecure_channel(registry.address)), [code]

    class Proxy(grpc.GenericRpcHandler):
        def service(self, call):
            def answer(request, context):
                if failures:
                    context.abort(failures.pop(), "the stream was reset")
                return channel.unary_unary(call.method)(request, 10)

            return None if call.method.endswith("/Attend") else grpc.unary_unary_rpc_method_handler(answer)

    proxy = grpc.server(ThreadPoolExecutor(4), [Proxy()])
    address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
    proxy.start()
    stack.callback(proxy.stop, None)
    assert new_peer(transport="tcp", server_address=address).load(IDENTITY, 0, random_weights(0)).origin == "peer"
    assert not failures


@pytest.mark.slow
@pytest.mark.parametrize("require_peers", [False, True])
def test_a_large_model_outlasts_a_pause_of_its_only_source(registry, spawn, new_peer, monkeypatch, require_peers):
    monkeypatch.setattr(from_peers, "_LARGE_BYTES", 1)
    source, nothing_left, failed_searches = spawn(Worker, transport="tcp"), Finder.nothing_left, []

    def resume_after_two_searches(finder):
        failed_searches.append(error := nothing_left(finder))
        if len(failed_searches) == 2:  # Without more time, the second would be the last.
            source.signal(signal.SIGCONT)
        return error

    monkeypatch.setattr(Finder, "nothing_left", resume_after_two_searches)
    peer = new_peer(transport="tcp", require_peers=require_peers)
    source.share(1)
    source.signal(signal.SIGSTOP)
    assert peer.load(IDENTITY, 0, random_weights(0), fallback=lambda: None).origin == "peer"
    assert "no answer in time" in str(failed_searches[0])


def test_a_source_that_fails_a_large_model_twice_is_given_up(registry, spawn, new_peer, monkeypatch):
    monkeypatch.setattr(from_peers, "_LARGE_BYTES", 1)
    (source := spawn(Worker, transport="tcp")).share(1)
    source.flip_a_bit()
    report = new_peer(transport="tcp").load(IDENTITY, 0, random_weights(0), fallback=lambda: None)
    assert report.origin == "storage" and "failed its digest check" in report.reason


@pytest.mark.slow
def test_a_claim_is_kept_through_a_slow_last_search(registry, spawn, new_peer, tmp_path, monkeypatch):
    waiter, find, searches = spawn(Worker, transport="tcp"), Finder.find, []
    waiter.finish()

    def find_slowly_with_the_claim(finder):
        searches.append(finder)
        if len(searches) == 2:
            waiter.begin("load", 1, note=tmp_path / "reads")
            wait_until(lambda: (tmp_path / "reads").exists() or waited() > LEASE_SECONDS + 2, 30)
        return find(finder)

    def waited():
        return max((load["seconds"] for load in listed_loads() if load["upstreams"]), default=0)

    monkeypatch.setattr(Finder, "find", find_slowly_with_the_claim)
    report = new_peer(transport="tcp").load(IDENTITY, 0, random_weights(1), fallback=lambda: None)
    assert (report.origin, waiter.finish().origin) == ("storage", "peer")


def skip_an_hour_when_told(worker, folder):
    step = Waiter.step

    def step_by_our_clock(waiter):
        skipped = 3600 if (folder / "an hour later").exists() else 0
        waiter.clock = lambda: time.monotonic() + skipped
        return step(waiter)

    Waiter.step = step_by_our_clock


@pytest.mark.slow
def test_of_waiters_that_give_up_only_one_reads_storage(registry, spawn, tmp_path):
    _, *waiters = cold_start(spawn, tmp_path, prepare=skip_an_hour_when_told, wait_timeout=3000)
    (tmp_path / "an hour later").touch()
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
def full_source(registry, new_peer, stack, monkeypatch):
    """The leases of all the readers that a source takes, and what ends them."""
    new_peer(transport="tcp", stall_timeout=1).share(IDENTITY, 0, random_weights(1))
    settings, held = mx.Settings(), stack.enter_context(contextlib.ExitStack())
    client = stack.enter_context(contextlib.closing(for_commands(settings)))
    with monkeypatch.context() as patch:
        # This only sets the scene, and a busy host may hold up one of these many calls.
        patch.setattr("modelexpress.pull.peer_client.ANSWER_SECONDS", 60)
        (source,) = Finder(client, IDENTITY, 0, Trust(settings)).find()
        return [held.enter_context(source.lease()) for _ in range(leases.MOST_LEASES)], held


@pytest.mark.slow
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


@pytest.mark.slow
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
