"""Whatever comes from the network ends in a value or in one of our errors."""

import contextlib
import random
import re
import socket
import struct

import grpc
import pytest
import torch
from google.protobuf.message import DecodeError

import modelexpress as mx
from modelexpress import limits
from modelexpress import p2p_pb2 as pb
from modelexpress.errors import RegistryError, SourceError
from modelexpress.model.discover import discover
from modelexpress.model.weights import Weights
from modelexpress.pieces.channels import ChannelPool
from modelexpress.pieces.layout import LAYOUT_VERSION, Layout
from modelexpress.pieces.manifest import Manifest
from modelexpress.pull.peer_client import Source, _availability
from modelexpress.registry.client.trust import Trust
from modelexpress.transport.tcp.link import TcpLink
from modelexpress.transport.tcp.server import MAGIC
from modelexpress.wire import peer_pb2
from tests.support.processes import ROOT
from tests.support.servers import listening_exporter
from tests.support.workers import random_weights, same


def mutations(data, count):
    chance = random.Random(0)
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            at, size = chance.randrange(len(mutant) + 1), chance.choice([1, 1, 1, 4, 8])
            new = chance.choice([chance.randbytes(size), bytes(size), b"\xff" * size, b"\x7f" * size])
            mutant[at : at + chance.choice([size, size, size, 0])] = chance.choice([new, new, new, b""])
        yield bytes(mutant)


def outcomes(message, use):
    """How many mutants were used, and how many refused."""
    used = refused = 0
    for data in mutations(message.SerializeToString(), 4000):
        try:
            use(type(message).FromString(data))
            used += 1
        except SourceError:
            refused += 1
        except DecodeError:
            pass
    return used, refused


@pytest.fixture
def weights():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    model.scale, model.flag, model.count, model.alias = 0.5, True, 3, model[0].weight.T
    return discover(model)


def test_fuzzed_layouts(weights):
    assert min(outcomes(weights.layout.to_wire(), lambda m: weights.layout.first_difference(Layout.from_wire(m)))) > 20


def test_fuzzed_manifests(weights):
    def use(message):
        manifest = Manifest.from_wire(message)
        assert manifest.id
        weights.scalar_writes(manifest)

    message = weights.take_manifest().to_wire()
    assert message.scalars and min(outcomes(message, use)) > 20


def test_fuzzed_availability():
    from modelexpress.swarm.planner import Planner

    def use(event):
        availability, planner = next(_availability(iter([event]))), Planner(20)
        planner.add("up", 1)
        planner.update(
            "up",
            int.from_bytes(availability.have, "little"),
            availability.reader_index,
            availability.reader_count,
            availability.pace / (1 << 20),
        )
        assert set(planner.take("up", 0)) <= set(range(20))

    assert (
        min(
            outcomes(
                peer_pb2.LeaseEvent(
                    availability={"have": b"\xff\xff\x0f", "reader_index": 1, "reader_count": 3, "pace": 9}
                ),
                use,
            )
        )
        > 20
    )


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_fuzzed_tcp_frames_get_whole_pieces_or_nothing(stack):
    tensors, settings = {"w": torch.arange(100, dtype=torch.uint8)}, mx.Settings()
    exporter = stack.enter_context(contextlib.closing(listening_exporter(Weights(tensors, {}), settings)))
    answered = 0
    for frame in mutations(MAGIC + b"T" * 16 + struct.pack("<III", 2, 0, 0), 400):
        grant, reply = peer_pb2.Grant(), b""
        with exporter.admit(grant), socket.create_connection(("127.0.0.1", grant.tcp.port), 5) as sock:
            with contextlib.suppress(OSError):
                sock.sendall(frame.replace(b"T" * 16, grant.tcp.ticket))
                sock.shutdown(socket.SHUT_WR)
                while data := sock.recv(1000):
                    reply += data
            assert reply == bytes(range(100)) * (len(reply) // 100)
            assert not reply or frame.startswith(MAGIC + b"T" * 16)
            answered += bool(reply)
    assert 10 < answered < 390


def test_silent_strangers_do_not_keep_a_reader_out(stack):
    settings, grant, tensors = mx.Settings(stall_timeout=30), peer_pb2.Grant(), random_weights(0)
    served = Weights(random_weights(1), {})
    exporter = stack.enter_context(contextlib.closing(listening_exporter(served, settings)))
    stack.enter_context(exporter.admit(grant))
    for _ in range(100):
        stack.enter_context(socket.create_connection(("127.0.0.1", grant.tcp.port)))
    weights = Weights(tensors, {})
    with contextlib.closing(TcpLink("127.0.0.1", grant.tcp, settings, ChannelPool(weights))) as link:
        list(link.read(0, range(len(weights.pieces))))
    assert same(tensors, random_weights(1))


def test_oversized_manifests_and_layouts_are_refused_with_their_limit():
    with pytest.raises(SourceError, match="number of pieces is 1,000,001, and the limit is 1,000,000"):
        Manifest.from_wire(peer_pb2.Manifest(piece_digests=bytes(16 * (limits.PIECES + 1))))
    with pytest.raises(SourceError, match="number of scalars"):
        Manifest.from_wire(peer_pb2.Manifest.FromString(b"\x1a\x00" * (limits.SCALARS + 1)))
    with pytest.raises(SourceError, match="number of tensors"):
        Layout.from_wire(peer_pb2.Layout(version=LAYOUT_VERSION, names="\0" * limits.TENSORS, views=bytes(24)))


@pytest.mark.slow
def test_a_trillion_parameters_on_one_rank_fit():
    """61 layers of 384 experts, unfused and with scales, in 16-bit values."""
    import numpy as np

    from modelexpress.pieces.cutting import Pieces

    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj.{part}"
        for layer in range(61)
        for expert in range(384)
        for matrix in ("gate", "up", "down")
        for part in ("weight", "weight_scale_inv")
    ]
    sizes = np.array([2 * 7168 * 2048, 4 * 56 * 16] * (len(names) // 2))
    pieces = Pieces(np.zeros(len(names), np.int64), sizes)
    assert pieces.nbytes > 2e12
    manifest = Manifest("", bytes(16 * len(pieces)), {(name, "scale"): 1.0 for name in names}).to_wire()
    layout = Layout({}, names, [""], np.zeros((len(names), 3), np.int64)).to_wire()
    assert max(manifest.ByteSize(), layout.ByteSize()) < limits.MESSAGE_BYTES / 4
    assert Manifest.from_wire(manifest).count == len(pieces) and Layout.from_wire(layout).names == names


def test_an_oversized_message_is_refused_by_the_registry_and_by_a_source(registry, new_peer):
    worker = pb.WorkerMetadata(nixl_metadata=bytes(limits.MESSAGE_BYTES))
    with pytest.raises(RegistryError, match="larger than max"):
        mx.MxClient().publish_metadata(mx.SourceIdentity(model_name="m"), worker, "w")
    peer = new_peer(transport="tcp")
    peer.share(mx.SourceIdentity(model_name="m", revision="1"), rank=0, weights=random_weights(1))
    for address, path, size in [
        (registry.address, "/model_express.p2p.P2pService/ListSources", limits.MESSAGE_BYTES + 1),
        (peer._worker.shares[0].relay()[0], "/modelexpress.v1.PeerService/Describe", 10_000),
    ]:
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError, match="larger than max"):
            channel.unary_unary(path)(bytes(size), 20)


def test_an_endpoint_cannot_name_a_local_socket(monkeypatch):
    """To gRPC, "unix:80" is the socket file named 80."""
    targets = []
    monkeypatch.setattr(grpc, "insecure_channel", lambda target, options: targets.append(target) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Source("w", "unix:80", Trust(mx.Settings(trusted_network=True)))
    assert targets == ["dns:///unix:80"]
    for endpoint in ("unix:/run/socket", "unix-abstract:name", "vsock:2:80", ""):
        with pytest.raises(SourceError, match="no usable endpoint"):
            Source("w", endpoint, Trust(mx.Settings()))


def test_nothing_can_be_unpickled():
    unsafe = r"\bpickle\.|import .*\b(pickle|marshal|dill)\b|torch\.load\(|_object(_list)?\(|(?<![.\w])(eval|exec)\("
    assert re.search(unsafe, (ROOT / "benchmarks/contenders.py").read_text())
    assert [path.name for path in ROOT.glob("modelexpress/**/*.py") if re.search(unsafe, path.read_text())] == []
