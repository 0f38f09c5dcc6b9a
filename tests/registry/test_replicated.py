"""Several registry processes on one real Valkey, with real workers."""

import contextlib
import signal

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import modelexpress as mx
from modelexpress import p2p_pb2 as pb
from modelexpress.errors import RegistryError
from modelexpress.p2p_pb2_grpc import P2pServiceStub
from tests.support.hooks import note_waits, pause_at_the_first_piece, wait_for_waits
from tests.support.processes import finish_all, fork_command, wait_until
from tests.support.servers import Forwarder, Valkey, certificates
from tests.support.workers import IDENTITY, Worker, count_waiters, random_weights, same

BEAT = {"MX_HEARTBEAT_INTERVAL_SECS": "1"}


def ready(address):
    with contextlib.closing(mx.MxClient(address)) as client, contextlib.suppress(RegistryError):
        return len(client.list_sources(IDENTITY, pb.SOURCE_STATUS_READY).instances)


def is_healthy(address, service=""):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), 5)
    return reply.status == reply.SERVING


@pytest.fixture
def replicas(valkey, start_registry, stack, monkeypatch):
    """Two registries behind one address, which is in MX_SERVER_ADDRESS."""
    registries = [start_registry(store=valkey.url, env=BEAT) for _ in range(2)]
    service = stack.enter_context(contextlib.closing(Forwarder(registry.port for registry in registries)))
    monkeypatch.setenv("MX_SERVER_ADDRESS", service.address)
    return registries


def workers(spawn, count, **settings):
    made = [spawn(Worker, 16, transport="tcp", max_upload_rate="16MB/s", env=BEAT, **settings) for _ in range(count)]
    finish_all(made)
    return made


def test_a_source_published_through_one_replica_is_pulled_through_another(valkey, start_registry, new_peer):
    first = start_registry(store=valkey.url)
    second = start_registry(env={"MX_METADATA_BACKEND": "redis", "REDIS_URL": valkey.url})
    new_peer(server_address=first.address).share(IDENTITY, rank=0, weights=random_weights(1))
    weights = random_weights(0)
    assert new_peer(server_address=second.address).load(IDENTITY, rank=0, weights=weights).origin == "peer"
    assert same(weights, random_weights(1))


@pytest.mark.parametrize("fault", ["kill a replica", "restart the store", "flush the store"])
@pytest.mark.slow
def test_a_fault_during_a_fleet_start_loses_no_load(replicas, valkey, spawn, tmp_path, fault):
    """It strikes while one worker reads storage and two wait, and again while those pull and a fourth starts."""
    note = tmp_path / "storage loads"
    owner, *waiters, late = fleet = workers(spawn, 4)

    def strike(replica):
        if fault == "kill a replica":
            replica.kill()
        elif fault == "restart the store":
            valkey.kill()
            wait_until(lambda: not is_healthy(replica.address))
            valkey.start()
        else:
            valkey.command("FLUSHALL")

    pulling = [tmp_path / f"pulling-{n}" for n in range(2)]
    owner.begin("load", 1, storage_seconds=120, note=note, until=tmp_path / "done")
    wait_until(note.exists)
    for waiter, reached in zip(waiters, pulling, strict=True):
        waiter.run(pause_at_the_first_piece, reached, tmp_path / "struck")
        waiter.begin("load", 1, note=note)
    wait_until(lambda: count_waiters() == 2)
    strike(replicas[0])
    (tmp_path / "done").touch()
    owner.finish()
    wait_until(lambda: all(reached.exists() for reached in pulling))
    strike(replicas[0])
    late.begin("load", 1, note=note)
    (tmp_path / "struck").touch()
    assert [report.origin for report in finish_all([*waiters, late])] == ["peer"] * 3
    assert all(worker.holds(1) for worker in fleet) and len(note.read_text().split()) == 1
    wait_until(lambda: ready(replicas[1].address) == 4)


@pytest.mark.slow
def test_waiters_sit_out_a_store_that_takes_long_to_return(replicas, valkey, spawn, tmp_path):
    note, (owner, waiter) = tmp_path / "storage loads", workers(spawn, 2)
    waiter.run(note_waits, tmp_path)
    owner.begin("load", 1, storage_seconds=120, note=note, until=tmp_path / "done")
    wait_until(note.exists)
    waiter.begin("load", 1, note=note)
    wait_until(count_waiters)
    valkey.kill()
    wait_for_waits(tmp_path, count=2)  # Each follows a call that has failed, retries and all.
    (tmp_path / "done").touch()
    owner.finish()
    wait_for_waits(tmp_path)
    valkey.start()
    assert waiter.finish().origin == "peer"


@pytest.mark.slow
def test_sources_return_unaided_within_15_seconds_of_a_flush(valkey, start_registry, new_peer):
    registry = start_registry(store=valkey.url)
    new_peer(server_address=registry.address, transport="tcp").share(IDENTITY, rank=0, weights=random_weights(1))
    valkey.command("FLUSHALL")
    assert ready(registry.address) == 0
    wait_until(lambda: ready(registry.address), timeout=15)


@pytest.mark.slow
def test_a_claim_passes_to_exactly_one_waiter_across_replicas(replicas, spawn, tmp_path):
    note = tmp_path / "storage loads"
    owner, *waiters = [w for r in replicas for w in workers(spawn, 2, server_address=r.address)]
    owner.begin("load", 1, storage_seconds=60, note=note)
    wait_until(note.exists)
    for waiter in waiters:
        waiter.begin("load", 1, note=note)
    owner.kill()
    assert sorted(report.origin for report in finish_all(waiters)) == ["peer", "peer", "storage"]


@pytest.mark.parametrize("outage", ["killed", "frozen", "read-only"])
@pytest.mark.slow
def test_a_store_outage_is_unavailable_and_unhealthy_and_then_heals(valkey, start_registry, outage):
    registry = start_registry(store=valkey.url)
    assert is_healthy(registry.address)
    begin, end = {
        "killed": (valkey.kill, valkey.start),
        "frozen": [lambda n=n: valkey.process.send_signal(n) for n in (signal.SIGSTOP, signal.SIGCONT)],
        "read-only": [lambda n=n: valkey.command("CONFIG", "SET", "min-replicas-to-write", n) for n in (1, 0)],
    }[outage]
    begin()
    wait_until(lambda: not is_healthy(registry.address))
    assert is_healthy(registry.address, "liveness")
    record = pb.PublishMetadataRequest(identity={"model_name": "m"}, worker={}, worker_id="w")
    with grpc.insecure_channel(registry.address) as channel, pytest.raises(grpc.RpcError) as caught:
        stub = P2pServiceStub(channel)
        stub.PublishMetadata(record, 10) if outage == "read-only" else stub.ListSources(pb.ListSourcesRequest(), 10)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE and f"127.0.0.1:{valkey.port}" in caught.value.details()
    end()
    wait_until(lambda: is_healthy(registry.address))
    assert ready(registry.address) == 0


def test_bytes_per_heartbeat_do_not_depend_on_the_model(valkey, start_registry, stack):
    store = stack.enter_context(contextlib.closing(Forwarder([valkey.port])))
    client = stack.enter_context(
        contextlib.closing(mx.MxClient(start_registry(store=f"redis://{store.address}").address))
    )
    tensors = [pb.TensorDescriptor(name=f"model.layers.{n}.weight", size=n) for n in range(1300)]
    source_id = client.publish_metadata(IDENTITY, pb.WorkerMetadata(tensors=tensors), "w")
    assert b"model.layers.1299" in store.seen
    store.seen.clear()
    for _ in range(20):
        assert client.update_status(source_id, "w", 0, pb.SOURCE_STATUS_READY)
    assert len(store.seen) < 20 * 1000 and b"model.layers" not in store.seen


@pytest.mark.slow
def test_rediss_with_a_password_that_no_log_shows(stack, start_registry, tmp_path):
    folder = certificates(tmp_path / "tls", trustme.CA())
    files = ["--tls-cert-file", f"{folder}/tls.crt", "--tls-key-file", f"{folder}/tls.key"]
    valkey = Valkey(*files, "--tls-auth-clients", "no", "--requirepass", "hunter2", port_option="--tls-port")
    stack.callback(valkey.kill)
    with (tmp_path / "log").open("w") as log:
        trusting = f"@127.0.0.1:{valkey.port}?ssl_ca_certs={folder}/ca.crt"
        for url, works in [
            (f"rediss://:hunter2{trusting}", True),
            (f"rediss://:hunter2x{trusting}", False),
            (f"rediss://:hunter2@127.0.0.1:{valkey.port}", False),
        ]:
            assert is_healthy(start_registry(store=url, log=log, env={"MX_LOG_LEVEL": "DEBUG"}).address) == works
    text = (tmp_path / "log").read_text()
    assert "password" in text and "certificate verify failed" in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["--store", "redis://:hunter2/x@127.0.0.1"], {}, "percent-encoded"),
        (["--store", "redis://127.0.0.1?hunter2=1"], {}, "options that redis-py knows"),
        (["--store", ":hunter2@127.0.0.1:6379"], {}, "redis://host:port"),
        ([], {"MX_METADATA_BACKEND": "redis"}, "set REDIS_URL"),
        ([], {"MX_METADATA_BACKEND": "kubernetes"}, "redis or memory"),
    ],
)
def test_a_bad_store_is_explained(arguments, env, cause):
    result = fork_command("serve", "--port", "0", *arguments, env=env)
    assert result.returncode == 1 and cause in result.stderr
    assert "Traceback" not in result.stderr and "hunter2" not in result.stderr
