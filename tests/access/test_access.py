"""Tokens and TLS, on the registry, the peer service and the TCP data path."""

import contextlib
import logging
import socket
import struct

import grpc
import pytest
import torch
import trustme

import modelexpress as mx
from modelexpress import p2p_pb2 as pb
from modelexpress.access import tokens
from modelexpress.errors import RegistryError, SettingsError, SourceError
from modelexpress.model.weights import Weights
from modelexpress.pieces.channels import ChannelPool
from modelexpress.pull.peer_client import PeerClient, Source
from modelexpress.registry.client.trust import Trust
from modelexpress.transport.tcp.link import TcpLink
from modelexpress.transport.tcp.server import MAGIC
from modelexpress.wire import peer_pb2, peer_pb2_grpc, swarm_pb2
from tests.support.processes import fork_command
from tests.support.servers import Forwarder, certificates
from tests.support.workers import IDENTITY, random_weights, same


def sharing(peer, weights=None):
    """The worker id and endpoint of a new share."""
    peer.share(IDENTITY, rank=0, weights=weights or random_weights(1))
    (share,) = peer._worker.shares
    return share.shard.worker_id, share.relay()[0]


def refusals(address, messages, service, request):
    """The status of each of a service's methods, for a caller with no token."""
    codes = set()
    with grpc.insecure_channel(address) as channel:
        described = messages.DESCRIPTOR.services_by_name[service]
        for method in described.methods:
            with pytest.raises(grpc.RpcError) as caught:
                next(channel.unary_stream(f"/{described.full_name}/{method.name}")(request, 5))
            codes.add(caught.value.code())
    return codes


@pytest.mark.slow
def test_every_call_and_the_data_path_refuse_a_caller_with_no_token(start_registry, new_peer):
    registry = start_registry(env={"MX_AUTH_TOKEN": "secret"})
    worker_id, endpoint = sharing(new_peer(server_address=registry.address, auth_token="secret"))
    request = peer_pb2.ShareRequest(worker_id=worker_id)
    for target in [
        (registry.address, pb, "P2pService", b""),
        (registry.address, swarm_pb2, "SwarmService", b""),
        (endpoint, peer_pb2, "PeerService", request.SerializeToString()),
    ]:
        assert refusals(*target) == {grpc.StatusCode.UNAUTHENTICATED}

    # NIXL's connection details are in the grant, and nowhere else.
    with PeerClient(worker_id, endpoint, Trust(mx.Settings(auth_token="secret"))).lease() as (grant, *_):
        with grpc.insecure_channel(endpoint) as channel:
            described = peer_pb2_grpc.PeerServiceStub(channel).Describe(
                request, 5, [("authorization", "Bearer secret")]
            )
        assert grant.nixl.agent and grant.nixl.agent not in described.SerializeToString()
        with socket.create_connection(("127.0.0.1", grant.tcp.port), 5) as sock, contextlib.suppress(ConnectionError):
            sock.sendall(MAGIC + bytes(16) + struct.pack("<II", 1, 0))
            assert sock.recv(1) == b""


@pytest.mark.slow
def test_a_token_file_rotates_with_no_restart(start_registry, new_peer, tmp_path):
    file = tmp_path / "token"
    file.write_text("old\n")
    registry = start_registry(env={"MX_AUTH_TOKEN_PATH": str(file)})
    settings = {"server_address": registry.address, "transport": "tcp"}
    source = sharing(new_peer(auth_token_path=str(file), **settings))

    def accepted():
        """By the source and by the registry."""
        found = []
        for token in ("old", "new", "wrong", ""):
            with contextlib.suppress(SourceError):
                Source(*source, Trust(mx.Settings(auth_token=token)))
                found.append(token)
            with mx.Peer(mx.Settings(auth_token=token, **settings)) as peer, contextlib.suppress(mx.LoadError):
                peer.load(IDENTITY, rank=0, weights=random_weights(0))
                found.append(token)
        return found

    assert accepted() == ["old"] * 2
    for text, expected in [("old\nnew\n", ["old", "old", "new", "new"]), ("new", ["new"] * 2), ("", ["new"] * 2)]:
        file.write_text(text)
        assert accepted() == expected


@pytest.mark.parametrize("data", [b"t", b" t \r\n\r\n", b"\xef\xbb\xbft\r\n", b'"t"\r'])
def test_token_files_as_editors_save_them(tmp_path, data):
    (tmp_path / "token").write_bytes(data)
    assert tokens.tokens(mx.Settings(auth_token_path=str(tmp_path / "token"))) == ["t"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_token_file_in_utf_16_is_refused_with_the_cause(tmp_path, encoding):
    (tmp_path / "token").write_text("t\r\n", encoding=encoding)
    with pytest.raises(SettingsError, match="not UTF-16"):
        tokens.tokens(mx.Settings(auth_token_path=str(tmp_path / "token")))


@pytest.mark.parametrize("data", [None, b"", b"hunter2 and more", b"${TOKEN}\n"])
def test_a_server_does_not_start_open_when_its_token_file_is_unusable(tmp_path, data):
    if data is not None:
        (tmp_path / "hunter2").write_bytes(data)
    result = fork_command("serve", "--port", "0", env={"MX_AUTH_TOKEN_PATH": str(tmp_path / "hunter2")})
    assert result.returncode == 1 and "MX_AUTH_TOKEN_PATH" in result.stderr
    assert "Traceback" not in result.stderr and "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"auth_token": "hunter2", "auth_token_path": "file"}, "both set"),
        ({"server_address": "https://user:hunter2@registry"}, "expected host:port"),
        ({"tls_mutual": True}, "needs the certificates"),
        ({"tls_dir": "folder", "server_address": "http://registry"}, "Use https://"),
    ],
)
def test_settings_that_conflict(settings, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        mx.Settings(**settings)
    assert "hunter2" not in str(caught.value)


def test_no_secret_reaches_a_log(start_registry, new_peer, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    folder = certificates(tmp_path / "tls", trustme.CA())
    with (tmp_path / "log").open("w") as log:
        env = {"MX_AUTH_TOKEN": "hunter2", "MX_TLS_DIR": folder, "MX_LOG_LEVEL": "DEBUG"}
        registry = start_registry(env=env, log=log)
    reports = [
        new_peer(server_address=registry.address, auth_token=token, tls_dir=folder).load(
            IDENTITY, rank=0, weights=random_weights(0), fallback=lambda: None
        )
        for token in ("hunter2", "hunter2", "hunter2-wrong")
    ]
    assert reports[1].origin == "peer" and "MX_AUTH_TOKEN" in reports[2].reason
    text = f"{caplog.text}{(tmp_path / 'log').read_text()}{reports}{mx.Settings(auth_token='hunter2')!r}"
    assert "hunter2" not in text and "PRIVATE KEY" not in text


@pytest.fixture
def secured(start_registry, new_peer, tmp_path):
    """A registry and a source with TLS, and the settings of callers with other certificates."""

    def secured(mutual, weights=None):
        ours, theirs = trustme.CA(), trustme.CA()
        folders = {
            "member": certificates(tmp_path / "member", ours),
            "anonymous": certificates(tmp_path / "anonymous", ours, names=()),
            "stranger": certificates(tmp_path / "stranger", theirs, trusts=ours),
            "distrustful": certificates(tmp_path / "distrustful", ours, trusts=theirs),
            "plain": "",
        }
        registry = start_registry(env={"MX_TLS_DIR": folders["member"], "MX_TLS_MUTUAL": str(mutual)})
        common = {"server_address": registry.address, "transport": "tcp", "stall_timeout": 1}
        source = sharing(new_peer(tls_dir=folders["member"], tls_mutual=mutual, **common), weights)
        return source, {name: mx.Settings(tls_dir=folder, **common) for name, folder in folders.items()}

    return secured


def first_piece(offer, settings):
    weights = Weights({"w": torch.zeros(1 << 16, dtype=torch.uint8)}, {})
    with contextlib.closing(TcpLink("127.0.0.1", offer, settings, ChannelPool(weights))) as link:
        return next(link.read(0, [0]))


@pytest.mark.parametrize(("mutual", "admitted"), [(False, ["member", "anonymous", "stranger"]), (True, ["member"])])
def test_who_gets_past_tls_on_each_of_the_three_paths(secured, mutual, admitted, monkeypatch):
    monkeypatch.setattr("modelexpress.registry.client.connection._RETRY_SECONDS", 0)
    source, callers = secured(mutual)

    def call_registry(settings):
        with mx.Peer(settings) as peer:
            peer._worker.registry.call("ListSources", pb.ListSourcesRequest())

    def read_data(settings):
        with PeerClient(*source, Trust(callers["member"])).lease() as (grant, *_):
            first_piece(grant.tcp, settings)

    for path in (call_registry, lambda settings: Source(*source, Trust(settings)), read_data):
        passed = []
        for name, settings in callers.items():
            with contextlib.suppress(RegistryError, SourceError):
                path(settings)
                passed.append(name)
        assert passed == admitted


def test_weights_arrive_whole_and_cross_the_wire_encrypted(secured, stack):
    marked = {"w": torch.frombuffer(bytearray(b"weights!" * 8192), dtype=torch.uint8)}
    source, callers = secured(True, marked)
    with mx.Peer(callers["member"]) as peer:
        weights = {"w": torch.zeros_like(marked["w"])}
        assert peer.load(IDENTITY, rank=0, weights=weights).transport == "tcp" and same(weights, marked)
    with PeerClient(*source, Trust(callers["member"])).lease() as (grant, *_):
        tap = stack.enter_context(contextlib.closing(Forwarder([grant.tcp.port])))
        assert first_piece(peer_pb2.TcpOffer(port=tap.port, ticket=grant.tcp.ticket), callers["member"]) == [0]
    assert len(tap.seen) > 1 << 16 and b"weights!" not in tap.seen and grant.tcp.ticket not in tap.seen


def test_a_worker_with_tls_never_talks_to_one_without(registry, new_peer, tmp_path):
    worker_id, endpoint = sharing(new_peer())
    with_tls = mx.Settings(tls_dir=certificates(tmp_path, trustme.CA()), stall_timeout=1)
    with pytest.raises(SourceError, match="MX_TLS_DIR"):
        Source(worker_id, f"http://{endpoint}", Trust(with_tls))
    with PeerClient(worker_id, endpoint, Trust(mx.Settings())).lease() as (grant, *_), pytest.raises(SourceError):
        first_piece(grant.tcp, with_tls)


def test_a_certificate_must_name_a_peer(new_peer, tmp_path):
    folder = certificates(tmp_path / "web", trustme.CA(), names=["127.0.0.1"])
    source = sharing(new_peer(server_address="127.0.0.1:1", tls_dir=folder, transport="tcp"))
    with pytest.raises(SourceError, match="MX_TLS_DIR"):
        Source(*source, Trust(mx.Settings(tls_dir=folder)))


def test_new_certificates_are_served_with_no_restart(secured, tmp_path):
    _, callers = secured(True)
    certificates(tmp_path / "member", renewed := trustme.CA())
    settings = callers["member"].model_copy(update={"tls_dir": certificates(tmp_path / "renewed", renewed)})
    for _ in range(2):
        with mx.Peer(settings) as peer:
            assert peer.load(IDENTITY, rank=0, weights=random_weights(0)).origin == "peer"
        (tmp_path / "member/ca.crt").unlink(missing_ok=True)  # The servers keep the last whole set.


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ({"tls.key": None}, "must hold"),
        ({"tls.key": None, "tls.crt": None}, "needs tls.crt and tls.key"),
        ({"ca.crt": None}, "MX_TLS_MUTUAL needs ca.crt"),
        ({"ca.crt": b""}, "must be PEM"),
        ({"tls.key": trustme.CA().private_key_pem.bytes()}, "the key of tls.crt"),
    ],
)
def test_unusable_certificates_are_explained(tmp_path, spoil, cause):
    from modelexpress.access.tls import for_server

    folder = certificates(tmp_path, trustme.CA())
    for name, data in spoil.items():
        (tmp_path / name).unlink() if data is None else (tmp_path / name).write_bytes(data)
    with pytest.raises(SettingsError, match=cause):
        for_server(mx.Settings(tls_dir=folder, tls_mutual=True))
