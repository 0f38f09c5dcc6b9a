import contextlib
import json
import os
import signal
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import modelexpress as mx
from modelexpress import p2p_pb2 as pb
from modelexpress.errors import RegistryError
from modelexpress.p2p_pb2_grpc import P2pServiceStub
from modelexpress.swarm.timing import HEARTBEAT_PATIENCE
from modelexpress.wire.swarm_pb2 import SyncRequest
from modelexpress.wire.swarm_pb2_grpc import SwarmServiceStub
from tests.support.processes import MODELEXPRESS, ROOT, run_command, wait_until

UPSTREAM = ROOT / ".build/upstream"


def run_script(address, package=None):
    environment = {**os.environ, "PYTHONPATH": str(package)} if package else None
    command = [sys.executable, ROOT / "tests/support/upstream_client.py", address]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=120).stdout
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
def test_one_script_works_alike_with_upstreams_client_and_ours(start_registry):
    theirs, ours = run_script(start_registry().address, UPSTREAM), run_script(start_registry().address)
    assert theirs.pop("package").startswith(str(UPSTREAM)), "run `make test`, which installs upstream"
    assert not ours.pop("package").startswith(str(UPSTREAM))
    our_schema, their_schema = ours.pop("schema"), theirs.pop("schema")
    assert our_schema == {name: their_schema[name] for name in our_schema}
    expected = {"id": "5a5f555570065064", "ready at first": 0, "beats": [True, False], "ready": [3], "all": 1}
    assert theirs == ours == {**expected, "missing": False, "intact": True}


def test_a_heartbeat_that_has_queued_makes_the_registry_ask_for_fewer(registry):
    record = pb.PublishMetadataRequest(identity={"model_name": "m"}, worker={"worker_rank": 0}, worker_id="w")
    with grpc.insecure_channel(registry.address) as channel:
        source_id = P2pServiceStub(channel).PublishMetadata(record).mx_source_id
        beat = SyncRequest(mx_source_id=source_id, worker_id="w", state="COMPLETE", heartbeat=True)

        def delay(seconds_left):
            return SwarmServiceStub(channel).Sync(beat, timeout=seconds_left).heartbeat_delay

        wait_until(lambda: delay(60) > 0)
        usual = delay(60)
        delay(HEARTBEAT_PATIENCE / 2)
        wait_until(lambda: delay(60) != usual)
        assert delay(60) == pytest.approx(3 * usual)


def test_health_and_reflection_need_no_token_and_the_rest_does(start_registry, monkeypatch):
    registry = start_registry(env={"MX_AUTH_TOKEN": "secret"})
    with grpc.insecure_channel(registry.address) as channel:
        for service in ("", "model_express.p2p.P2pService"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert "model_express.p2p.P2pService" in reflection.get_services()
        assert reflection.FindFileContainingSymbol("model_express.p2p.SourceIdentity").service
    with pytest.raises(RegistryError, match="MX_AUTH_TOKEN"):
        mx.MxClient(registry.address).list_sources()
    monkeypatch.setenv("MX_AUTH_TOKEN", "secret")
    assert not mx.MxClient(registry.address).list_sources().instances


def test_https_never_means_plaintext(registry):
    with pytest.raises(RegistryError, match="unreachable"):
        mx.MxClient(f"https://{registry.address}").list_sources()


def test_a_real_registry_expires_by_its_setting(start_registry):
    with contextlib.closing(mx.MxClient(start_registry(env={"MX_HEARTBEAT_TIMEOUT_SECS": "0.2"}).address)) as client:
        identity = mx.SourceIdentity(model_name="m")
        client.publish_metadata(identity, pb.WorkerMetadata(status=pb.SOURCE_STATUS_READY), "w")
        wait_until(lambda: client.list_sources(identity, pb.SOURCE_STATUS_STALE).instances)
        assert not client.list_sources(identity, pb.SOURCE_STATUS_READY).instances


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_ends_it_cleanly(start_registry, number):
    registry = start_registry(command=MODELEXPRESS)
    registry.signal(number)
    registry.process.join(10)
    assert registry.process.exitcode == 0


def test_a_port_in_use_is_refused(registry):
    result = run_command("serve", "--port", registry.port)
    assert result.returncode == 1 and "the port is in use" in result.stderr and "Traceback" not in result.stderr
