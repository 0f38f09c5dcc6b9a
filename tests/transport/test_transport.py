"""One contract, held against every transport and every kind of memory, between real processes."""

import contextlib
import signal
import socket
import struct
import threading
import time

import pytest
import torch

import modelexpress as mx
from modelexpress.errors import SourceError, TransportError
from modelexpress.model.device.accelerator import HOST
from modelexpress.model.memory import DeviceMemory
from modelexpress.model.weights import Weights
from modelexpress.pieces.regions import HostMemory
from modelexpress.transport.choice import Dialer, Transports
from modelexpress.transport.nixl.agent import without
from modelexpress.transport.nixl.reach import is_one_sided
from modelexpress.transport.tcp import link as tcp
from modelexpress.transport.tcp.server import MAGIC
from modelexpress.wire import peer_pb2
from tests.support.hooks import changed, shorten_stall
from tests.support.servers import certificates
from tests.support.workers import Worker, random_weights, same

STALL = 0.5  # Only for reads that are meant to stall.


def as_weights(tensors, memory):
    return Weights(tensors, {}, host=DeviceMemory if memory == "staged" else HostMemory)


def tensors_on(memory, seed):
    tensors = random_weights(seed, device="cuda" if memory == "cuda" else "cpu")
    return {**tensors, "small1": tensors["small1"].cpu()}  # GPU models keep a few tensors on the host.


class Exporting:
    cpu_share_while_idle = Worker.cpu_share_while_idle

    def __init__(self, transport, memory):
        self.settings = settings = mx.Settings(transport=transport)
        self.impatience = contextlib.ExitStack()
        self.weights = as_weights(tensors_on(memory, 1), memory)
        (transports := Transports(settings)).tcp.listen("127.0.0.1")
        self.exporters = list(transports.exporters(self.weights))
        self.leases = contextlib.ExitStack()

    def grant(self):
        grant = peer_pb2.Grant()
        for exporter in self.exporters:
            self.leases.enter_context(exporter.admit(grant))
        return grant.SerializeToString()

    def lose_patience(self):
        self.impatience.enter_context(changed(self.settings, stall_timeout=STALL))

    def regain_patience(self):
        self.impatience.close()

    def end_leases(self):
        self.leases.close()

    def close(self):
        for exporter in self.exporters:
            exporter.close()

    def capture_graphs(self, seconds):
        value, deadline = torch.zeros(1, device="cuda"), time.monotonic() + seconds
        while time.monotonic() < deadline:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                value += 1
                time.sleep(0.2)


class Reading:
    def __init__(self, grant, transport, memory, **settings):
        self.tensors = tensors_on(memory, 0)
        self.weights = as_weights(self.tensors, memory)
        self.weights.synchronize()
        self.transports = Transports(mx.Settings(transport=transport, **settings))
        self.dialer = Dialer(self.weights, self.transports)
        self.link = self.dialer.connect("127.0.0.1", peer_pb2.Grant.FromString(grant))

    def close(self):
        self.link.close()
        self.dialer.close()
        self.transports.close()

    def read(self, pieces=None, lane=0):
        pieces = range(len(self.weights.pieces)) if pieces is None else pieces
        return [piece for group in self.link.read(lane, pieces) for piece in group]

    def begin_to_read(self):
        """Returns once it waits for the source's bytes, or has them all. Only for a process of its own."""
        reached, fill = threading.Event(), tcp.fill
        tcp.fill = lambda *arguments: (reached.set(), fill(*arguments))
        threading.Thread(target=lambda: (self.read(), reached.set()), daemon=True).start()
        assert reached.wait(60)

    def is_complete(self):
        return same(self.tensors, random_weights(1))

    def snapshot(self):
        return {name: tensor.clone() for name, tensor in self.tensors.items()}


PATHS = {
    "tcp": ("tcp", "host", None),
    "tcp staged": ("tcp", "staged", None),
    "tcp tls": ("tcp", "host", None),
    "nixl": ("auto", "host", None),
    "nixl staged": ("auto", "staged", None),
    "nixl over ucx tcp": ("nixl", "host", "tcp,self"),
    "tcp cuda": ("tcp", "cuda", None),
    "ipc cuda": ("auto", "cuda", None),
}


def paths(*names):
    marked = [pytest.param(name, marks=[pytest.mark.gpu] if "cuda" in name else []) for name in names or PATHS]
    return pytest.mark.parametrize("path", marked, indirect=True)


@pytest.fixture
def path(request, spawn, stack, monkeypatch, tmp_path):
    """A source process, and a function that opens a reader of it in this one."""
    transport, memory, ucx = PATHS[request.param]
    if ucx:
        monkeypatch.setenv("UCX_TLS", ucx)
    if "tls" in request.param:
        import trustme  # A GPU host need not have it.

        monkeypatch.setenv("MX_TLS_DIR", certificates(tmp_path, trustme.CA()))
        monkeypatch.setenv("MX_TLS_MUTUAL", "1")
    source = spawn(Exporting, transport, memory)

    def open_reader(elsewhere=False):
        if elsewhere:
            return spawn(Reading, source.grant(), transport, memory)
        reader = Reading(source.grant(), transport, memory)
        stack.callback(reader.close)
        assert reader.link.transport == request.param.split()[0]
        return reader

    return source, open_reader


@pytest.mark.slow
@paths()
def test_lanes_deliver_exactly_the_pieces_asked_for(path):
    source, open_reader = path
    reader = open_reader()
    assert reader.read([4, 1]) == [4, 1]
    assert not reader.tensors["large"][: 1 << 19].any() and not reader.is_complete()

    rest, lanes = [p for p in range(len(reader.weights.pieces)) if p not in (1, 4)], reader.link.lanes
    threads = [threading.Thread(target=reader.read, args=(rest[lane::lanes], lane)) for lane in range(lanes)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert reader.is_complete()
    # CPU time does not grow on a slow host. A thread that spins would take all that it is given.
    assert source.cpu_share_while_idle(0.5) < 0.03


@pytest.mark.slow
@paths()
def test_a_killed_source_is_an_error(path):
    source, open_reader = path
    reader = open_reader()
    reader.read([0])
    source.kill()
    with pytest.raises(SourceError):
        reader.read()


@pytest.mark.slow
@paths("tcp", "tcp tls", "tcp staged", "nixl over ucx tcp", "tcp cuda")
def test_a_frozen_source_stalls_and_its_late_bytes_change_nothing(path):
    source, open_reader = path
    reader = open_reader()
    reader.read([0])
    source.signal(signal.SIGSTOP)
    shorten_stall(reader.link, STALL)
    with pytest.raises(SourceError, match="no data moved"):
        reader.read()
    reader.link.close()
    fenced = reader.snapshot()
    source.signal(signal.SIGCONT)
    # A later request is answered after the earlier one. Over UCX's TCP, that one may end the source's process.
    with contextlib.suppress(*([EOFError, ConnectionError, SourceError] if reader.link.transport == "nixl" else [])):
        open_reader().read()
    assert same(reader.tensors, fenced) and not reader.is_complete()


@paths("nixl", "ipc cuda")
def test_one_sided_reads_need_nothing_of_the_source(path):
    source, open_reader = path
    reader = open_reader()
    on_gpu = [
        n for n, region in enumerate(reader.weights.pieces.region) if reader.weights.spans.devices[region] != HOST
    ]
    if on_gpu:  # IPC leaves the host's few pieces to TCP.
        reader.read(sorted(set(range(len(reader.weights.pieces))) - set(on_gpu)))
    source.signal(signal.SIGSTOP)
    reader.read(on_gpu or None)
    assert reader.is_complete()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "nixl"])
def test_a_paused_source_survives_nixl_readers_that_come_and_go(spawn, transport):
    """With UCX's keepalive on, the source segfaults within a few rounds."""
    source = spawn(Exporting, transport, "host")
    for _ in range(12):
        grant = source.grant()
        source.signal(signal.SIGSTOP)
        with (
            contextlib.closing(Reading(grant, transport, "host", stall_timeout=STALL)) as reader,
            contextlib.suppress(SourceError),
        ):
            reader.read()
        source.signal(signal.SIGCONT)
    assert source.grant() and source.process.is_alive()


@pytest.mark.slow
@paths("tcp", "tcp tls", "tcp staged", "nixl", "tcp cuda", "ipc cuda")
def test_a_source_survives_a_reader_that_dies_while_it_is_paused(path):
    source, open_reader = path
    doomed = open_reader(elsewhere=True)
    doomed.finish()
    source.signal(signal.SIGSTOP)
    doomed.begin_to_read()
    doomed.kill()
    source.signal(signal.SIGCONT)
    reader = open_reader()
    reader.read()
    assert reader.is_complete() and source.process.is_alive()


@pytest.mark.slow
@paths()
def test_an_aborted_link_reads_no_more(path):
    reader = path[1]()
    reader.link.abort()
    with pytest.raises(SourceError):
        reader.read()


@pytest.mark.slow
@paths("tcp", "tcp tls")
@pytest.mark.parametrize("end", ["end_leases", "close"])
def test_tcp_serves_only_while_the_lease_lasts(path, end):
    source, open_reader = path
    reader = open_reader()
    reader.read([0])
    getattr(source, end)()
    with pytest.raises(SourceError):
        reader.read()


@paths("tcp")
def test_tcp_hangs_up_on_a_bad_request_and_serves_on(path):
    source, open_reader = path
    offer = peer_pb2.Grant.FromString(source.grant()).tcp
    hello = MAGIC + offer.ticket
    first_piece = struct.pack("<II", 1, 0)
    source.lose_patience()
    for sent in [b"", MAGIC + bytes(16) + first_piece, hello + struct.pack("<II", 1, 999), hello + b"\xff" * 4]:
        with socket.create_connection(("127.0.0.1", offer.port), timeout=60) as sock:
            sock.sendall(sent)
            with contextlib.suppress(ConnectionResetError):
                assert sock.recv(1) == b""
    source.regain_patience()
    reader = open_reader()
    reader.read()
    assert reader.is_complete()


@paths("tcp cuda", "ipc cuda")
def test_serving_does_not_break_a_graph_capture(path):
    source, open_reader = path
    reader = open_reader()
    source.begin("capture_graphs", 3)
    for _ in range(20):
        reader.read()
        time.sleep(0.1)  # This spreads the reads over the three seconds of capturing.
    source.finish()
    assert reader.is_complete()


@pytest.mark.parametrize("elsewhere", [{"machine": "another host"}, {"nonce": b"another process!"}])
@pytest.mark.slow
def test_auto_takes_tcp_where_reads_would_not_be_one_sided(spawn, elsewhere):
    grant = peer_pb2.Grant.FromString(spawn(Exporting, "auto", "host").grant())
    grant.nixl.reach.rdma = False
    assert [is_one_sided(grant.nixl.reach, mx.Settings(), on_device=each) for each in (False, True)] == [True, False]
    grant.nixl.reach.MergeFrom(peer_pb2.Reach(**elsewhere))
    with contextlib.closing(Reading(grant.SerializeToString(), "auto", "host").link) as link:
        assert link.transport == "tcp"


@pytest.mark.parametrize("ucx", [None, "all"])
@pytest.mark.slow
def test_a_source_never_offers_ucx_tcp_unless_forced(spawn, monkeypatch, ucx):
    grant = spawn(Exporting, "auto", "host", env={"UCX_TLS": ucx} if ucx else {}).grant()
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    with pytest.raises(SourceError, match="NIXL"):
        Reading(grant, "nixl", "host").read()


def test_ucx_transport_lists_lose_only_what_is_unwanted():
    cases = {"all": "^tcp", "^sm": "^sm,tcp", "rc,tcp,cuda_copy": "rc,cuda_copy", "^tcp": "^tcp", "tcp": "self"}
    assert {given: without(given, ["tcp"]) for given in cases} == cases
    for_gpus = {"": "^tcp,cuda_ipc", "rc,cuda": "rc,cuda_copy,gdr_copy", "rc,cuda_ipc": "rc"}
    assert {given: without(given, ["tcp", "cuda_ipc"]) for given in for_gpus} == for_gpus


def test_a_back_end_that_cannot_start_is_an_error_only_when_forced():
    """LIBFABRIC needs EFA, which test hosts lack."""
    weights = as_weights(random_weights(1), "host")
    *_, exporter = Transports(mx.Settings(nixl_backend="LIBFABRIC")).exporters(weights)
    with exporter.admit(grant := peer_pb2.Grant()):
        assert not grant.HasField("nixl") and "LIBFABRIC" in grant.not_offered[0]
    with pytest.raises(TransportError, match="LIBFABRIC"):
        list(Transports(mx.Settings(nixl_backend="LIBFABRIC", transport="nixl")).exporters(weights))
