"""Fleets of real processes."""

import concurrent.futures
import contextlib
import copy
import os
import signal
import subprocess
import time
import types

import grpc
import pytest

from modelexpress import p2p_pb2, p2p_pb2_grpc
from modelexpress.errors import ConnectionLostError
from modelexpress.load import status
from modelexpress.load.activity import usage
from modelexpress.pull import progress
from modelexpress.pull.loop import Pull
from modelexpress.pull.upstream import Upstream
from modelexpress.swarm.claim import LEASE_SECONDS
from modelexpress.swarm.planner import Planner
from modelexpress.transport.nixl.link import NixlLink
from modelexpress.transport.tcp.link import TcpLink
from modelexpress.transport.tcp.server import TcpExporter
from tests.support.chaos import Chaos
from tests.support.hooks import note_waits, pause_at_the_first_piece, read_only_from, shorten_stall, wait_for_waits
from tests.support.processes import finish_all, wait_until
from tests.support.workers import IDENTITY, Worker, count_waiters

MEGABYTES = 24
NBYTES = (MEGABYTES << 20) + 777
CAPPED = {"max_upload_rate": "30MB/s"}

each_transport = pytest.mark.parametrize("transport", ["tcp", "nixl"])


@pytest.fixture
def fleet(spawn):
    def fleet(count, share=False, **settings):
        workers = [spawn(Worker, MEGABYTES, **settings) for _ in range(count)]
        finish_all([worker.begin("share", 1) for worker in workers] if share else workers)
        return workers

    return fleet


def load_all(workers, *args, **kwargs):
    reports = finish_all([worker.begin("load", *args, **kwargs) for worker in workers])
    assert all(finish_all([worker.begin("holds", 1) for worker in workers]))
    return reports


def own_id(worker):
    return worker.peer._worker.shares[0].shard.worker_id


def readers(worker):
    return len(worker.peer._worker.shares[0].relay()[1]._leases)


@pytest.mark.slow
@each_transport
def test_targets_relay_so_that_the_source_sends_about_one_copy(registry, fleet, transport):
    (source,) = fleet(1, share=True, transport=transport, max_upload_rate="15MB/s")
    reports, source_id = load_all(fleet(4, transport=transport)), source.run(own_id)
    assert all(sum(report.bytes_by_source.values()) == NBYTES for report in reports)
    assert sum(report.bytes_by_source.get(source_id, 0) for report in reports) < 2 * NBYTES


def count_only_time_that_caps_cost(worker):
    """The pull's clock starts once both sources have answered, and stands still unless the faster one's cap is all
    that holds it up. A busy host would otherwise slow both to the same rate."""
    now, take = [1.0], Planner.take

    def take_or_move_the_clock(planner, name, _):
        upstreams = planner._upstreams
        if sum(bool(each.has) for each in upstreams.values()) < 2:
            return []
        is_idle = not any(each.in_flight for each in upstreams.values())
        pieces = take(planner, name, now[0])
        if is_idle and not pieces and name == max(upstreams, key=lambda each: upstreams[each].pace):
            now[0] = max(now[0], upstreams[name].not_before)
        return pieces

    Planner.take, progress.time = take_or_move_the_clock, types.SimpleNamespace(monotonic=lambda: now[0])


@each_transport
@pytest.mark.slow
def test_sources_are_read_at_once_each_within_its_cap(registry, fleet, transport):
    (fast,), (slow,) = (fleet(1, share=True, transport=transport, max_upload_rate=f"{n}MB/s") for n in (24, 6))
    (target,) = fleet(1, transport=transport)
    target.run(count_only_time_that_caps_cost)
    (report,) = load_all([target])
    from_fast, from_slow = (report.bytes_by_source[source.run(own_id)] for source in (fast, slow))
    assert from_fast > 2 * from_slow and from_fast < 24e6 * (report.transfer_seconds + 0.3)


def links_to(source_id, action):
    """Calls `action` with each link to that source, before it is read."""
    run_lane = Upstream._run_lane

    def act_and_run(upstream, link, lane):
        if upstream._name == source_id:
            action(link)
        run_lane(upstream, link, lane)

    Upstream._run_lane = act_and_run


def strike_at_its_first_piece(worker, source_id, pid, fate):
    links, struck, verify = set(), [], progress.PullProgress.verify

    def strike_and_verify(self, name, *arguments):
        if name == source_id and not struck:
            struck.append(name)
            os.kill(pid, fate)
            for link in links:
                shorten_stall(link, 0.5)
        return verify(self, name, *arguments)

    links_to(source_id, links.add)
    read_only_from(source_id, until=lambda: struck)
    progress.PullProgress.verify = strike_and_verify


@pytest.mark.parametrize(
    ("transport", "fate"),
    [("tcp", signal.SIGKILL), ("nixl", signal.SIGKILL), ("tcp", signal.SIGSTOP), ("nixl over tcp", signal.SIGSTOP)],
)
@pytest.mark.slow
def test_a_failed_sources_pieces_are_kept_and_its_late_bytes_change_nothing(
    registry, fleet, monkeypatch, transport, fate
):
    if transport == "nixl over tcp":  # Where a read needs the source to run.
        monkeypatch.setenv("UCX_TLS", "tcp,self")
    settings = {"transport": transport.split()[0], "max_upload_rate": "10MB/s"}
    (failing, _), (target,) = fleet(2, share=True, **settings), fleet(1, **settings)
    failing_id = failing.run(own_id)
    target.run(strike_at_its_first_piece, failing_id, failing.process.pid, fate)
    report = target.load()
    assert 0 < report.bytes_by_source[failing_id] < NBYTES / 2 and target.holds(1)
    if fate == signal.SIGSTOP:
        target.run(overwrite)
        failing.signal(signal.SIGCONT)
        # Until it has learnt that its reader has left. Over UCX's TCP, that may end its process.
        with contextlib.suppress(*([EOFError, ConnectionError] if transport == "nixl over tcp" else [])):
            wait_until(lambda: not failing.run(readers))
        time.sleep(0.3)  # Nothing signals that no byte comes. A longer pause only makes this stricter.
        assert target.holds(0)


def overwrite(worker):
    for tensor in worker.weights.values():
        tensor.zero_()


def jam_the_data_path(worker):
    """It goes on sending heartbeats and granting leases."""
    worker.asked = []
    TcpExporter.answer = lambda self, sock: (worker.asked.append(1), time.sleep(30))


def times_asked(worker):
    return len(worker.asked)


def stall_on(worker, source_id):
    """Only that source gets little time, and the others wait until it has failed."""
    failed, fail = [], Pull._fail
    Pull._fail = lambda *arguments: (fail(*arguments), failed.append(1))
    links_to(source_id, lambda link: shorten_stall(link, 0.5))
    read_only_from(source_id, until=lambda: failed)


def ask_first(worker, source_id):
    """Otherwise another source could send everything before this one connects."""
    asked, take = [], Planner.take

    def take_and_note(planner, name, now):
        asked.extend(pieces := take(planner, name, now))
        return pieces

    Planner.take = take_and_note
    read_only_from(source_id, until=lambda: asked)


@pytest.mark.slow
def test_a_source_that_sends_no_data_is_left_and_later_readers_avoid_it(registry, fleet):
    stuck, _ = fleet(2, share=True, transport="tcp", **CAPPED)
    stuck.run(jam_the_data_path)
    first, second = fleet(2, transport="tcp")
    first.run(stall_on, stuck.run(own_id))
    assert load_all([first])[0].origin == "peer"
    asked = stuck.run(times_asked)
    assert asked and load_all([second])[0].origin == "peer" and stuck.run(times_asked) == asked


def trickle(worker):
    def answer(self, sock):
        for _ in range(300):
            sock.send(b"\0")
            time.sleep(0.1)

    TcpExporter.answer = answer


def judge_trickles_early(worker):
    """The short limit reaches only the check that compares upstreams with each other."""
    watch = Pull._watch

    def watch_impatiently(pull):
        view = copy.copy(pull)
        view._settings = pull._settings.model_copy(update={"stall_timeout": 0.5})
        watch(view)

    Pull._watch = watch_impatiently


def test_a_trickling_source_does_not_hold_the_last_piece(registry, fleet):
    slow, _ = fleet(2, share=True, transport="tcp", **CAPPED)
    slow.run(trickle)
    (target,) = fleet(1, transport="tcp", transfer_timeout=15)
    target.run(judge_trickles_early)
    target.run(ask_first, slow.run(own_id))
    (report,) = load_all([target])
    assert len(report.bytes_by_source) == 1


def drop_the_first_connection(worker):
    for link in (TcpLink, NixlLink):

        def read_once_broken(self, *args, link=link, read=link.read):
            link.read = read
            self.abort()
            raise ConnectionLostError("dropped")

        link.read = read_once_broken


@pytest.mark.slow
@each_transport
def test_one_dropped_connection_does_not_cost_the_only_source(registry, fleet, transport):
    fleet(1, share=True, transport=transport)
    (target,) = fleet(1, transport=transport)
    target.run(drop_the_first_connection)
    (report,) = load_all([target])
    assert (report.origin, report.transport) == ("peer", transport)


def begin_with(worker, source_id, reached):
    read_only_from(source_id, until=reached.exists)


@each_transport
@pytest.mark.slow
def test_when_the_only_source_dies_one_target_reads_storage_and_the_rest_finish_from_it(
    registry, fleet, transport, tmp_path
):
    (source,), targets = (
        fleet(1, share=True, transport=transport, max_upload_rate="6MB/s"),
        fleet(3, transport=transport),
    )
    source_id, reached = source.run(own_id), [tmp_path / f"reached-{n}" for n in range(3)]
    for target, note in zip(targets, reached, strict=True):
        target.run(begin_with, source_id, note)
        target.run(pause_at_the_first_piece, note, tmp_path / "killed")
        target.begin("load", 1)
    wait_until(lambda: all(note.exists() for note in reached))
    source.kill()
    (tmp_path / "killed").touch()
    reports = finish_all(targets)
    assert sorted(report.origin for report in reports) == ["peer", "peer", "storage"]
    assert all(source_id in report.bytes_by_source for report in reports if report.origin == "peer")
    assert all(target.holds(1) for target in targets)


@pytest.mark.slow
def test_a_cold_fleet_reads_storage_once_even_if_the_registry_restarts(registry, start_registry, fleet, tmp_path):
    workers, note = fleet(5, transport="tcp"), tmp_path / "loads"
    for worker in workers[1:]:
        worker.begin("load", 1, storage_seconds=120, note=note, until=tmp_path / "done")
    wait_until(note.exists)
    workers[0].begin("load")  # It has no storage, and can only wait.
    wait_until(lambda: count_waiters() == 4)
    registry.kill()
    start_registry(port=registry.port)
    wait_until(lambda: count_waiters() == 4)
    (tmp_path / "done").touch()
    assert sorted(report.origin for report in finish_all(workers)) == ["peer"] * 4 + ["storage"]
    assert len(note.read_text().split()) == 1 and all(worker.holds(1) for worker in workers)


@pytest.fixture
def behind_an_owner(registry, fleet, tmp_path):
    def start(busy):
        """An owner that reads storage until the file `done` exists, and three waiters, of which one has no storage."""
        owner, watcher, *waiters = fleet(4, transport="tcp", storage_stall_timeout=1.5)
        for waiter in (watcher, *waiters):
            waiter.run(note_waits, tmp_path)
        owner.begin("load", 1, storage_seconds=120, busy=busy, note=tmp_path / "reads", until=tmp_path / "done")
        wait_until((tmp_path / "reads").exists)
        return owner, [waiter.begin("load", 1) for waiter in waiters] + [watcher.begin("load")]

    return start


@pytest.mark.parametrize("fate", ["dies", "hangs"])
@pytest.mark.slow
def test_a_claim_passes_to_exactly_one_waiter_if_its_owner(behind_an_owner, fate):
    owner, waiters = behind_an_owner(busy=fate == "dies")
    if fate == "dies":
        owner.kill()
    assert sorted(report.origin for report in finish_all(waiters, 30)) == ["peer", "peer", "storage"]


@pytest.mark.slow
def test_a_claim_outlasts_its_lease_while_its_owner_works(behind_an_owner, tmp_path):
    _, waiters = behind_an_owner(busy=True)
    wait_for_waits(tmp_path, replicas=3, lasting=LEASE_SECONDS + 2)
    (tmp_path / "done").touch()
    assert [report.origin for report in finish_all(waiters, 30)] == ["peer"] * 3


def load_a_model_that_storage_reshapes(worker, folder):
    def count(kind):
        return len(list(folder.glob(f"{kind}-*")))

    def read_storage():
        earlier = count("read")
        (folder / f"read-{os.getpid()}").touch()
        # The second load lasts until the other three wait for it. Those never finish if they take turns.
        wait_until(lambda: not earlier or (count("waited") == 3 if earlier == 1 else count("read") == 5), 30)
        worker.weights["extra"] = worker.weights["large"][:1]

    status.log.info = lambda *line: (folder / f"waited-{os.getpid()}").touch()
    return worker.peer.load(IDENTITY, rank=0, weights=worker.weights, fallback=read_storage).reason


def test_replicas_that_refuse_each_others_layout_stop_taking_turns(registry, fleet, tmp_path):
    first, *others = fleet(5, transport="tcp")
    first.run(load_a_model_that_storage_reshapes, tmp_path)
    reasons = finish_all([worker.begin("run", load_a_model_that_storage_reshapes, tmp_path) for worker in others])
    assert all("its layout differs" in reason for reason in reasons)


def test_waiting_has_a_limit(registry, fleet, tmp_path):
    owner, waiter = fleet(2, transport="tcp", wait_timeout=0.3)
    owner.begin("load", 1, storage_seconds=60, note=tmp_path / "loads")
    wait_until((tmp_path / "loads").exists)
    (report,) = load_all([waiter], 1)
    assert report.origin == "storage" and "MX_WAIT_TIMEOUT" in report.reason


@pytest.fixture
def four_call_registry(registry, stack, monkeypatch):
    """Upstream's own server is not on any package index. This passes on only the calls that it has."""
    stub = p2p_pb2_grpc.P2pServiceStub(stack.enter_context(grpc.insecure_channel(registry.address)))
    methods = p2p_pb2.DESCRIPTOR.services_by_name["P2pService"].methods_by_name
    forward = {name: staticmethod(lambda request, _, name=name: getattr(stub, name)(request)) for name in methods}
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(4))
    p2p_pb2_grpc.add_P2pServiceServicer_to_server(type("Forward", (), forward), server)
    monkeypatch.setenv("MX_SERVER_ADDRESS", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    stack.callback(server.stop, None)


@pytest.mark.slow
@each_transport
def test_peers_load_through_a_registry_with_only_upstreams_four_calls(four_call_registry, fleet, transport):
    reports = [load_all([worker], 1)[0] for worker in fleet(3, transport=transport, max_upload_rate="60MB/s")]
    assert [report.origin for report in reports] == ["storage", "peer", "peer"]
    assert len(reports[2].bytes_by_source) == 2


@pytest.mark.parametrize("transport", ["tcp", "auto"])
@pytest.mark.slow
def test_random_faults(transport):
    with Chaos(transport, seed=7) as chaos:
        chaos.run(faults=8)
    assert chaos.origins["nixl" if transport == "auto" else "tcp"]


def test_the_work_of_a_child_process_counts_as_progress():
    with subprocess.Popen(["dd", "if=/dev/zero", "of=/dev/null", "bs=1M"]) as child:
        try:
            before = usage().read
            wait_until(lambda: usage().read - before > 1 << 28)
        finally:
            child.kill()


def test_the_last_pieces_do_not_wait_for_a_silent_source(registry, fleet):
    """Waiting for the stall limit would outlast the pull's own."""
    stuck, _ = fleet(2, share=True, transport="tcp", **CAPPED)
    stuck.run(jam_the_data_path)
    (target,) = fleet(1, transport="tcp", stall_timeout=60, transfer_timeout=20)
    target.run(ask_first, stuck.run(own_id))
    (report,) = load_all([target])
    assert report.origin == "peer" and stuck.run(times_asked)
