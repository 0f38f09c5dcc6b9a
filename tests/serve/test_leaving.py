"""Sources that stop in good order, and sources that are killed."""

import signal
import subprocess
import sys

import pytest

import modelexpress as mx
from modelexpress.serve.drain import drain_workers
from tests.serve.test_lifetime import ready
from tests.support.processes import MODELEXPRESS, finish_all, run_command, wait_until
from tests.support.workers import IDENTITY, Worker, listed_loads, random_weights


def stop_on_sigterm(worker):
    def stop(*_):
        with worker.peer:
            sys.exit()

    signal.signal(signal.SIGTERM, stop)


@pytest.fixture
def mid_pull(registry, spawn):
    def mid_pull(rate, prepare=None, **settings):
        source, reader = spawn(Worker, max_upload_rate=rate, **settings), spawn(Worker)
        finish_all([source.begin("share", 1), reader])
        if prepare:
            source.run(prepare)
        reader.begin("load", 1)
        wait_until(lambda: any(load["bytes"] for load in listed_loads()))
        return source, reader

    return mid_pull


@pytest.mark.parametrize("way", ["SIGTERM", "its own handler", "the end of its script", "drain"])
@pytest.mark.slow
def test_a_stopping_source_takes_no_new_reader_and_lets_the_present_one_finish(mid_pull, new_peer, stack, way):
    source, reader = mid_pull("1500kB/s", stop_on_sigterm if way == "its own handler" else None)
    (source_id,) = ready()
    if way == "drain":
        command = [*MODELEXPRESS, "drain", "--pid", str(source.process.pid)]
        draining = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    elif way == "the end of its script":
        source.leave(wait=False)
    else:
        source.signal(signal.SIGTERM)
    wait_until(lambda: source_id not in ready())
    assert reader.finish().bytes_by_source.keys() == {source_id} and reader.holds(1)
    if way == "drain":
        assert draining.communicate(timeout=20)[0] == "drained 1 worker(s)\n" and source.holds(1)
    else:
        source.process.join(20)
        assert source.process.exitcode == (-signal.SIGTERM if way == "SIGTERM" else 0)
    assert source_id not in new_peer().load(IDENTITY, 0, random_weights(0)).bytes_by_source


@pytest.mark.slow
def test_a_reader_that_needs_too_long_keeps_its_pieces_and_goes_on_elsewhere(mid_pull, new_peer):
    source, reader = mid_pull("300kB/s")
    (source_id,) = ready()
    reader.signal(signal.SIGSTOP)
    new_peer().share(IDENTITY, 0, random_weights(1))
    (drained,) = drain_workers(0.1, source.process.pid)
    reader.signal(signal.SIGCONT)
    assert "MX_DRAIN_TIMEOUT" in drained.problem
    assert reader.finish().bytes_by_source[source_id] and reader.holds(1)


def test_a_drained_worker_shares_nothing_more_and_others_are_left_alone(registry, spawn):
    drained, other = spawn(Worker, transport="tcp"), spawn(Worker, transport="tcp")
    finish_all([drained.begin("share", 1), other.begin("share", 1)])
    assert len(drain_workers(5, drained.process.pid)) == 1
    assert drained.load().origin == "peer" and len(ready()) == 1


def test_draining_nothing_succeeds(spawn):
    idle = spawn(Worker)
    result = run_command("drain", "--pid", idle.finish() or idle.process.pid)
    assert (result.returncode, result.stdout) == (0, "drained 0 worker(s)\n")


def test_a_programs_own_sigterm_handler_is_kept(registry, stack):
    stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, print))
    with mx.Peer():
        assert signal.getsignal(signal.SIGTERM) is print


@pytest.mark.slow
@pytest.mark.parametrize("store", ["memory", "valkey"])
def test_a_killed_source_is_unlisted_long_before_its_heartbeats_are_missed(
    start_registry, spawn, request, monkeypatch, store
):
    url = request.getfixturevalue("valkey").url if store == "valkey" else None
    monkeypatch.setenv("MX_SERVER_ADDRESS", start_registry(store=url, env={"MX_HEARTBEAT_TIMEOUT_SECS": "600"}).address)
    killed, living = spawn(Worker, transport="tcp"), spawn(Worker, transport="tcp")
    living.share(1)
    before = ready()
    killed.share(1)
    killed.kill()
    wait_until(lambda: ready() == before)


@pytest.mark.slow
def test_a_source_that_falls_silent_is_unlisted_and_returns_by_itself(registry, spawn):
    """A frozen process closes no connection, just as a host that has lost power does not."""
    source = spawn(Worker, transport="tcp", heartbeat_interval_secs=600)
    source.share(1)
    source.signal(signal.SIGSTOP)
    wait_until(lambda: not ready(), 30)
    source.signal(signal.SIGCONT)
    wait_until(ready)
