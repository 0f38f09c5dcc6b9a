"""Fleets of real processes."""

import concurrent.futures
import os
import signal
import subprocess
import time

import grpc
import pytest

from modelexpress import p2p_pb2, p2p_pb2_grpc
from modelexpress.errors import ConnectionLostError
from modelexpress.load import status
from modelexpress.load.activity import usage
from modelexpress.transport.nixl.link import NixlLink
from modelexpress.transport.tcp.link import TcpLink
from modelexpress.transport.tcp.server import TcpExporter
from tests.support.chaos import Chaos
from tests.support.processes import finish_all, wait_until
from tests.support.workers import IDENTITY, Worker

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


@each_transport
def test_targets_relay_so_that_the_source_sends_about_one_copy(registry, fleet, transport):
    (source,) = fleet(1, share=True, transport=transport, max_upload_rate="15MB/s")
    reports, source_id = load_all(fleet(4, transport=transport)), source.run(own_id)
    assert all(sum(report.bytes_by_source.values()) == NBYTES for report in reports)
    assert sum(report.bytes_by_source.get(source_id, 0) for report in reports) < 2 * NBYTES


@each_transport
@pytest.mark.slow
def test_sources_are_read_at_once_each_within_its_cap(registry, fleet, transport):
    (fast,), (slow,) = (fleet(1, share=True, transport=transport, max_upload_rate=f"{n}MB/s") for n in (24, 6))
    (report,) = load_all(fleet(1, transport=transport))
    from_fast, from_slow = (report.bytes_by_source[source.run(own_id)] for source in (fast, slow))
    assert from_fast > 2 * from_slow and from_fast < 24e6 * (report.seconds + 0.3)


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
    settings = {"transport": transport.split()[0], "stall_timeout": 0.5, "max_upload_rate": "10MB/s"}
    (failing, _), (target,) = fleet(2, share=True, **settings), fleet(1, **settings)
    failing_id = failing.run(own_id)
    target.begin("load")
    wait_until(lambda: failing.run(readers))
    time.sleep(0.4)
    failing.signal(fate)
    report = target.finish()
    assert 0 < report.bytes_by_source[failing_id] < NBYTES / 2 and target.holds(1)
    if fate == signal.SIGSTOP:
        target.run(overwrite)
        failing.signal(signal.SIGCONT)
        time.sleep(0.3)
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


def test_a_source_that_sends_no_data_is_left_and_later_readers_avoid_it(registry, fleet):
    stuck, _ = fleet(2, share=True, transport="tcp", **CAPPED)
    stuck.run(jam_the_data_path)
    first, second = fleet(2, transport="tcp", stall_timeout=0.5)
    assert load_all([first])[0].origin == "peer"
    asked = stuck.run(times_asked)
    assert asked and load_all([second])[0].origin == "peer" and stuck.run(times_asked) == asked


def trickle(worker):
    def answer(self, sock):
        for _ in range(300):
            sock.send(b"\0")
            time.sleep(0.1)

    TcpExporter.answer = answer


def test_a_trickling_source_does_not_hold_the_last_piece(registry, fleet):
    slow, _ = fleet(2, share=True, transport="tcp", **CAPPED)
    slow.run(trickle)
    (report,) = load_all(fleet(1, transport="tcp", stall_timeout=0.5, transfer_timeout=15))
    assert len(report.bytes_by_source) == 1


def drop_the_first_connection(worker):
    for link in (TcpLink, NixlLink):

        def read_once_broken(self, *args, link=link, read=link.read):
            link.read = read
            self.abort()
            raise ConnectionLostError("dropped")

        link.read = read_once_broken


@each_transport
def test_one_dropped_connection_does_not_cost_the_only_source(registry, fleet, transport):
    fleet(1, share=True, transport=transport)
    (target,) = fleet(1, transport=transport)
    target.run(drop_the_first_connection)
    (report,) = load_all([target])
    assert (report.origin, report.transport) == ("peer", transport)


@each_transport
@pytest.mark.slow
def test_when_the_only_source_dies_one_target_reads_storage_and_the_rest_finish_from_it(registry, fleet, transport):
    (source,), targets = (
        fleet(1, share=True, transport=transport, max_upload_rate="6MB/s"),
        fleet(3, transport=transport),
    )
    source_id = source.run(own_id)
    for target in targets:
        target.begin("load", 1)
    wait_until(lambda: source.run(readers) == 3)
    time.sleep(0.6)
    source.kill()
    reports = finish_all(targets)
    assert sorted(report.origin for report in reports) == ["peer", "peer", "storage"]
    assert all(source_id in report.bytes_by_source for report in reports if report.origin == "peer")
    assert all(target.holds(1) for target in targets)


def test_a_cold_fleet_reads_storage_once_even_if_the_registry_restarts(registry, start_registry, fleet, tmp_path):
    workers, note = fleet(5, transport="tcp"), tmp_path / "loads"
    for worker in workers[1:]:
        worker.begin("load", 1, storage_seconds=2.5, note=note)
    wait_until(note.exists)
    workers[0].begin("load")  # It has no storage, and can only wait.
    time.sleep(0.7)
    registry.kill()
    start_registry(port=registry.port)
    assert sorted(report.origin for report in finish_all(workers)) == ["peer"] * 4 + ["storage"]
    assert len(note.read_text().split()) == 1 and all(worker.holds(1) for worker in workers)


@pytest.mark.slow
def test_a_claim_passes_to_exactly_one_waiter_if_its_owner_dies_or_hangs_and_not_while_it_works(
    start_registry, fleet, tmp_path
):
    """The three fates run side by side, since each takes a whole lease."""
    fleets = {}
    for fate in ("killed", "hung", "working"):
        owner, watcher, *waiters = fleet(
            4, server_address=start_registry().address, transport="tcp", storage_stall_timeout=1.5
        )
        note = tmp_path / fate
        owner.begin("load", 1, storage_seconds=7 if fate == "working" else 60, busy=fate != "hung", note=note)
        wait_until(note.exists)
        fleets[fate] = [waiter.begin("load", 1) for waiter in waiters] + [watcher.begin("load")]
        if fate == "killed":
            owner.kill()
    origins = {fate: sorted(report.origin for report in finish_all(waiters, 30)) for fate, waiters in fleets.items()}
    assert origins == {
        "killed": ["peer", "peer", "storage"],
        "hung": ["peer", "peer", "storage"],
        "working": ["peer"] * 3,
    }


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
    (report,) = load_all(fleet(1, transport="tcp", stall_timeout=60, transfer_timeout=20))
    assert report.origin == "peer" and stuck.run(times_asked)
