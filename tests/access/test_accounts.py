"""ServiceAccount tokens, against a real Kubernetes API server."""

import contextlib
import os
import shutil
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import modelexpress as mx
from modelexpress.access import accounts, keys
from modelexpress.errors import ConnectionLostError, RegistryError, ReviewError, SourceError, TokenError
from modelexpress.pull.peer_client import Source
from modelexpress.registry.client.connection import for_commands
from modelexpress.registry.client.keyring import Keyring
from modelexpress.registry.client.trust import Trust
from modelexpress.wire import access_pb2, peer_pb2, peer_pb2_grpc
from tests.access.test_access import sharing
from tests.refit.parties import Rollout, moe
from tests.support.kubernetes import ApiServer
from tests.support.processes import fork_command, free_port, is_stopped, wait_until
from tests.support.servers import Forwarder
from tests.support.workers import IDENTITY, random_weights, same

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("accounts")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        cluster = ApiServer()
        stack.callback(cluster.kill)
        folder = tmp_path_factory.mktemp("registry")
        shutil.copy(cluster.ca_file, folder / "ca.crt")
        (folder / "token").write_text(cluster.token("mx", "registry"))
        binding = ["--clusterrole=system:auth-delegator", "--serviceaccount=mx:registry"]
        cluster.kubectl("create", "clusterrolebinding", "mx", *binding)
        cluster.env = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(cluster.port),
            "MX_KUBERNETES_DIR": str(folder),
            "MX_SERVICE_ACCOUNTS": "fleet:source, fleet:reader, fleet:deleted",
        }
        cluster.source, cluster.reader = (cluster.token("fleet", name, "modelexpress") for name in ("source", "reader"))
        yield cluster


@pytest.fixture
def guarded(cluster, start_registry, monkeypatch):
    def start(env=(), **options):
        registry = start_registry(env={**cluster.env, **dict(env)}, **options)
        monkeypatch.setenv("MX_SERVER_ADDRESS", registry.address)
        return registry

    monkeypatch.setenv("MX_TRANSPORT", "tcp")
    monkeypatch.setattr("modelexpress.registry.client.keyring._REGISTRY_SECONDS", 2)
    return start


def get_keys(token, **settings):
    with contextlib.closing(for_commands(mx.Settings(auth_token=token, **settings))) as registry:
        return list(registry.call_keys("GetKeys", access_pb2.KeysRequest(), 3).keys)


def loads_from(peer):
    weights = random_weights(0)
    return peer.load(IDENTITY, rank=0, weights=weights).origin == "peer" and same(weights, random_weights(1))


def with_wrong_signature(token):
    return token[:-8] + token[-8:].swapcase()


def test_pods_with_tokens_of_their_own_share_weights_and_each_token_is_reviewed_once(cluster, guarded, new_peer):
    guarded({"MX_METRICS_PORT": str(port := free_port())})
    sharing(new_peer(auth_token=cluster.source))
    assert loads_from(new_peer(auth_token=cluster.reader))
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as page:
        assert b'mx_registry_token_reviews_total{result="accepted"} 2.0' in page.read()


def test_each_refusal_names_its_cause(cluster, guarded):
    guarded()
    deleted = cluster.token("fleet", "deleted", "modelexpress")
    cluster.kubectl("delete", "serviceaccount", "deleted", "--namespace=fleet")
    for token, cause in [
        ("", "missing or wrong"),
        ("secret", "projected ServiceAccount token"),
        (cluster.token("other", "source", "modelexpress"), "other:source is not in"),
        (cluster.token("fleet", "source"), "audience: modelexpress"),
        (with_wrong_signature(cluster.source), "Kubernetes does not accept"),
        (deleted, "Kubernetes does not accept"),
    ]:
        with pytest.raises(TokenError, match=cause):
            get_keys(token)


def test_the_api_servers_word_decides_and_not_what_a_token_claims(cluster, monkeypatch):
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, value)
    assert accounts.ApiServer(mx.Settings()).review(cluster.source) == ""
    assert "fleet:source is not in" in accounts.ApiServer(mx.Settings(service_accounts="a:b")).review(cluster.source)
    assert "audience" in accounts.ApiServer(mx.Settings(token_audience="other")).review(cluster.source)


def test_a_registry_that_may_not_review_says_which_role_it_needs_and_takes_a_new_token(cluster, tmp_path, monkeypatch):
    shutil.copy(cluster.ca_file, tmp_path / "ca.crt")
    (tmp_path / "token").write_text(cluster.token("mx", "unbound"))
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, value)
    api_server = accounts.ApiServer(mx.Settings(kubernetes_dir=str(tmp_path)))
    with pytest.raises(ReviewError, match="system:auth-delegator"):
        api_server.review(cluster.source)
    (tmp_path / "token").write_text(cluster.token("mx", "registry"))
    assert api_server.review(cluster.source) == ""


def test_a_source_refuses_a_caller_with_no_key_and_never_sees_a_readers_token(cluster, guarded, new_peer, stack):
    guarded()
    worker_id, endpoint = sharing(source := new_peer(auth_token=cluster.source))
    with grpc.insecure_channel(endpoint) as channel:
        for token in ("", "secret", cluster.reader):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                request = peer_pb2.ShareRequest(worker_id=worker_id)
                peer_pb2_grpc.PeerServiceStub(channel).Describe(request, 5, [("authorization", f"Bearer {token}")])
    tap = stack.enter_context(contextlib.closing(Forwarder([int(endpoint.rpartition(":")[2])])))
    source._worker.server.endpoint = tap.address
    Source(worker_id, tap.address, Trust(mx.Settings(auth_token=cluster.reader)))
    assert b"Bearer" in tap.seen and cluster.reader[-40:].encode() not in tap.seen


def test_a_reader_takes_nothing_from_whoever_else_has_a_listed_address(
    cluster, guarded, new_peer, start_registry, stack
):
    stranger = sharing(new_peer(server_address=start_registry().address))
    guarded()
    worker_id, endpoint = sharing(new_peer(auth_token=cluster.source))
    relay = stack.enter_context(contextlib.closing(Forwarder([int(endpoint.rpartition(":")[2])])))
    for listed in (stranger, (worker_id, relay.address)):
        with pytest.raises(SourceError, match="cannot prove"):
            Source(*listed, Trust(mx.Settings(auth_token=cluster.reader)))
    assert relay.seen and b"Bearer" not in relay.seen


def test_a_registry_with_no_accounts_has_no_keys_and_says_so(cluster, start_registry):
    assert get_keys("", server_address=start_registry().address) == []
    shared = start_registry(env={"MX_AUTH_TOKEN": "secret"}).address
    assert get_keys("secret", server_address=shared) == []
    with pytest.raises(TokenError, match="has no MX_SERVICE_ACCOUNTS"):
        get_keys(cluster.reader, server_address=shared)


@pytest.mark.parametrize("source_has_the_shared_token", [True, False])
def test_a_fleet_changes_over_from_a_shared_token(cluster, guarded, new_peer, source_has_the_shared_token):
    guarded({"MX_AUTH_TOKEN": "secret"})
    theirs, ours = ("secret", cluster.reader) if source_has_the_shared_token else (cluster.source, "secret")
    sharing(new_peer(auth_token=theirs))
    assert loads_from(new_peer(auth_token=ours))


def test_a_renewed_token_is_used_with_no_restart(cluster, guarded, new_peer, tmp_path):
    guarded()
    sharing(new_peer(auth_token=cluster.source))
    (tmp_path / "token").write_text(with_wrong_signature(cluster.reader))
    reader = new_peer(auth_token_path=str(tmp_path / "token"))
    with pytest.raises(mx.LoadError, match="Kubernetes does not accept"):
        loads_from(reader)
    (tmp_path / "token").write_text(cluster.reader)
    assert loads_from(reader)


def test_known_tokens_pass_while_the_api_server_is_frozen_and_new_ones_hear_why_they_wait(cluster, guarded, stack):
    guarded()
    assert get_keys(cluster.source)
    os.kill(pid := cluster._processes[-1].pid, signal.SIGSTOP)
    stack.callback(os.kill, pid, signal.SIGCONT)
    wait_until(lambda: is_stopped(pid))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(get_keys, cluster.reader)
        assert get_keys(cluster.source) and not waiting.done()
        with pytest.raises(RegistryError, match=r"API server .* reviews no tokens") as caught:
            waiting.result()
    assert not isinstance(caught.value, TokenError)
    os.kill(pid, signal.SIGCONT)
    assert get_keys(cluster.reader)


def test_keys_outlast_the_registry_and_are_replaced_by_the_next_ones(cluster, guarded, new_peer):
    registry = guarded()
    source = sharing(new_peer(auth_token=cluster.source))
    reader, newcomer, latecomer = (Trust(mx.Settings(auth_token=cluster.reader)) for _ in range(3))
    Source(*source, reader)
    registry.kill()
    Source(*source, reader)
    with pytest.raises(ConnectionLostError, match="cannot tell whether it is a stranger"):
        Source(*source, newcomer)
    guarded(port=registry.port)
    for trust in (latecomer, reader, newcomer):
        assert Source(*source, trust).manifest


def test_a_source_that_is_shut_out_drops_its_keys(cluster, guarded, new_peer):
    registry = guarded()
    ring, token = Keyring(mx.Settings(auth_token=cluster.source)), keys.reader_token(get_keys(cluster.reader)[1])
    assert ring.admits(token)
    registry.kill()
    guarded({"MX_SERVICE_ACCOUNTS": "fleet:reader"}, port=registry.port)
    wait_until(lambda: ring._refresh(5) and not ring.admits(token))


def test_replicas_agree_on_the_keys_and_keep_them_when_the_store_is_lost(cluster, guarded, valkey):
    first, second = (guarded(store=valkey.url).address for _ in range(2))
    before = set(get_keys(cluster.reader, server_address=first))
    assert before & set(get_keys(cluster.reader, server_address=second))
    valkey.command("FLUSHALL")
    assert before & set(get_keys(cluster.reader, server_address=second))


def test_a_trainer_and_a_rollout_have_tokens_of_their_own(cluster, guarded, stack):
    guarded()
    trainer = stack.enter_context(mx.Trainer("run", settings=mx.Settings(auth_token=cluster.source)))
    rollout = stack.enter_context(contextlib.closing(Rollout(settings={"auth_token": cluster.reader})))
    trainer.publish(1, moe(1, hidden=16))
    rollout.update(1)
    assert rollout.holds(moe(1, hidden=16))


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"KUBERNETES_SERVICE_HOST": ""}, "Run the registry in a pod"),
        ({"MX_KUBERNETES_DIR": "missing"}, "automountServiceAccountToken"),
        ({"MX_SERVICE_ACCOUNTS": "vllm"}, "namespace:name"),
    ],
)
def test_a_registry_that_could_not_review_does_not_start(cluster, env, cause):
    done = fork_command("serve", "--port", "0", env={**cluster.env, **env})
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
