"""`sources`, `diff`, `doctor`, near misses and metrics."""

import contextlib
import dataclasses
import json
import logging
import re
import resource
import subprocess
import urllib.request
from collections import Counter
from pathlib import Path

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import modelexpress as mx
from modelexpress import p2p_pb2 as pb
from modelexpress.cli import doctor
from modelexpress.cli.app import app
from modelexpress.errors import ModelExpressError
from modelexpress.identity.difference import differences
from modelexpress.identity.topology import Topology, expected_ranks
from modelexpress.registry import labels
from modelexpress.transport.nixl.nics import Port
from tests.support.processes import MODELEXPRESS, finish_all, free_port, run_command, wait_until
from tests.support.servers import certificates
from tests.support.workers import IDENTITY, Worker, random_weights

EP = dataclasses.replace(
    IDENTITY, tensor_parallel_size=2, expert_parallel_size=4, extra_parameters={"data_parallel_size": "2"}
)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def publish(identity, worker_id="w", rank=0, status=pb.SOURCE_STATUS_READY, **topology):
    with contextlib.closing(mx.MxClient()) as client:
        client.publish_metadata(
            identity, pb.WorkerMetadata(worker_rank=rank, status=status, topology=topology), worker_id
        )


def test_sources_shows_replicas_missing_ranks_and_why_storage_was_read(registry, new_peer):
    assert "lists no such source" in command("sources")
    for rank in (0, 3):
        publish(EP, f"w{rank}", rank)
    publish(EP, "withdrawn", 1, pb.SOURCE_STATUS_STALE)
    for _ in range(2):
        new_peer(transport="tcp").load(IDENTITY, rank=0, weights=random_weights(0), fallback=lambda: None)
    found = {source["mx_source_id"]: source for source in json.loads(command("sources", "--json"))["sources"]}
    whole, partial = found[IDENTITY.mx_source_id], found[EP.mx_source_id]
    assert (whole["replicas"], whole["missing_ranks"], partial["replicas"], partial["missing_ranks"]) == (
        2,
        [],
        0,
        [1, 2],
    )
    assert sorted(worker["origin"] for worker in whole["shards"][0]["workers"]) == ["peer", "storage"]
    text = command("sources", "ORG/")
    assert "no source for rank 1-2" in text and re.search(
        r"read storage: .*expert_parallel_size \(1 here, 4 there", text
    )
    assert "lists no such source" in command("sources", "another")


@pytest.mark.slow
def test_watch_shows_a_pull_advance_and_outlives_the_registry(registry, spawn, stack):
    source, target = (spawn(Worker, 16, transport="tcp", max_upload_rate="4MB/s") for _ in range(2))
    finish_all([source.begin("share", 1), target])
    watch = subprocess.Popen([*MODELEXPRESS, "sources", "--watch", "--json"], stdout=subprocess.PIPE)
    stack.callback(watch.kill)
    frames = (json.loads(watch.stdout.readline()) for _ in range(30))
    next(frames)
    target.begin("load")
    progress = []
    while (shard := next(frames)["sources"][0]["shards"][0]) and len(shard["workers"]) < 2:
        progress += [reader["progress"] for reader in shard["readers"] if reader["upstreams"]]
    assert progress == sorted(progress) and len(set(progress)) >= 2
    registry.kill()
    assert "unreachable" in next(frame["error"] for frame in frames if "error" in frame)


@given(*[st.integers(1, 3)] * 4, st.booleans())
def test_the_expected_ranks_are_those_that_workers_publish(tp, pp, dp, pcp, moe):
    topology = Topology(tp=tp, pp=pp, dp=dp, pcp=pcp, moe=moe, expert_parallel=False)
    for extras, stages in [({}, range(pp)), ({"role": "draft"}, [pp - 1])]:
        sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
        identity = mx.SourceIdentity(model_name="m", extra_parameters=topology.extra_parameters | extras, **sizes)
        assert expected_ranks(identity) == sorted(
            {topology.worker_rank(p) for p in topology.positions() if p.pp in stages}
        )


def test_names_from_the_network_print_as_plain_text(registry, new_peer, caplog):
    caplog.set_level(logging.INFO)
    nasty = "[red]\x1b[2J\x9b\u202e\nforged"
    theirs = dataclasses.replace(IDENTITY, revision=nasty, extra_parameters={nasty: nasty})
    named = mx.SourceIdentity(model_name=nasty)
    publish(theirs, nasty, **{labels.ORIGIN: "storage", labels.REASON: nasty})
    publish(named)
    new_peer(transport="tcp").load(IDENTITY, rank=0, weights=random_weights(0), fallback=lambda: None)
    for text in (command("sources"), command("diff", theirs.mx_source_id, named.mx_source_id), caplog.messages[-1]):
        assert "[red]\\x1b[2" in text and "\nforged" not in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_diff_takes_ids_and_files(registry, tmp_path, encoding):
    publish(EP, status=pb.SOURCE_STATUS_STALE)
    file = tmp_path / "identity.json"
    file.write_text(json.dumps({"identity": IDENTITY.to_dict()}, indent=1), encoding, newline="\r\n")
    assert json.loads(command("diff", "--json", file, EP.mx_source_id.upper()))["differences"] == [
        {"field": "tensor_parallel_size", "left": 1, "right": 2},
        {"field": "expert_parallel_size", "left": 1, "right": 4},
        {"field": "extra_parameters.data_parallel_size", "left": None, "right": "2"},
    ]
    assert re.search(r"data_parallel_size +2 +unset", command("diff", EP.mx_source_id, file))
    assert command("diff", file, file) == f"no difference: both are {IDENTITY.mx_source_id}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "neither an id"),
        ("", "not an identity file"),
        ('{"model_name": "\\ud800"}', "not an identity file"),
        ("[]", "no model_name"),
        ('{"model_name": "m", "tp": 2}', "'tp' is not a field"),
        ('{"model_name": "m", "tensor_parallel_size": "2"}', "tensor_parallel_size must be a whole number"),
    ],
)
def test_diff_explains_a_bad_file(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "file").write_text(text)
    with pytest.raises(ModelExpressError, match=cause):
        command("diff", tmp_path / "file", tmp_path / "file")


def test_diff_explains_an_unknown_id(registry):
    result = run_command("diff", "0" * 16, "1" * 16)
    assert result.returncode == 1 and "does not know 0000000000000000" in result.stderr


_words = st.sampled_from(["", "a", "A", "b"])
_identities = st.builds(
    mx.SourceIdentity,
    model_name=st.sampled_from("mM"),
    gpu_arch=_words,
    extra_parameters=st.dictionaries(_words, _words, max_size=2),
)


@given(_identities, _identities)
def test_there_is_a_difference_exactly_when_the_identities_differ(left, right):
    assert bool(differences(left, right)) == (left != right)


def test_a_near_miss_names_the_fields_of_the_closest_live_identity(registry, new_peer, caplog):
    caplog.set_level(logging.INFO)
    near = dataclasses.replace(IDENTITY, dtype="bfloat16", revision="r2")
    publish(near)
    publish(EP)
    publish(dataclasses.replace(IDENTITY, dtype="int8"), status=pb.SOURCE_STATUS_STALE)
    publish(dataclasses.replace(IDENTITY, model_name="another"))
    report = new_peer(transport="tcp").load(IDENTITY, rank=0, weights=random_weights(0), fallback=lambda: None)
    fields = "dtype (float32 here, bfloat16 there), revision (r1 here, r2 there)"
    assert (
        report.reason
        == f"no source has this id and rank; this model is served as {near.mx_source_id}, which differs in {fields}"
    )
    assert fields in caplog.messages[-1]


def test_a_source_is_found_behind_many_newer_dead_ones(registry, new_peer):
    new_peer(transport="tcp", heartbeat_interval_secs=60).share(IDENTITY, rank=0, weights=random_weights(1))
    for number in range(20):
        publish(IDENTITY, str(number))
    assert new_peer(transport="tcp").load(IDENTITY, rank=0, weights=random_weights(0)).origin == "peer"


def diagnose(env):
    result = run_command("doctor", "--json", env=env)
    found = json.loads(result.stdout)
    assert found["ready"] == (result.returncode == 0)
    return found["ready"], {check["name"]: (check["status"], check["detail"]) for check in found["checks"]}


@pytest.mark.slow
def test_doctor_on_a_ready_host(start_registry, tmp_path):
    env = {"MX_AUTH_TOKEN": "hunter2", "MX_TLS_DIR": certificates(tmp_path, trustme.CA()), "MX_TLS_MUTUAL": "1"}
    ready, checks = diagnose({**env, "MX_SERVER_ADDRESS": start_registry(env=env).address, "MX_TRANSPROT": "tcp"})
    assert ready and list(checks) == [
        "settings",
        "registry",
        "token",
        "peer",
        "tls",
        "nixl",
        "rdma",
        "memlock",
        "transport",
    ]
    assert (checks["token"], checks["tls"]) == (("ok", "accepted, and required"), ("ok", "mutual"))
    assert "MX_TRANSPROT" in checks["settings"][1] and re.search("back ends: .*UCX", checks["nixl"][1])
    assert "auto takes" in checks["transport"][1] and "hunter2" not in str(checks)


@pytest.mark.parametrize(
    ("env", "name", "status", "cause"),
    [
        ({"MX_SERVER_ADDRESS": ""}, "registry", "fail", "is not set"),
        ({"MX_SERVER_ADDRESS": "127.0.0.1:1"}, "registry", "fail", "connection refused"),
        ({"MX_AUTH_TOKEN": "wrong"}, "token", "fail", "missing or wrong"),
        ({"MX_TRANSPORT": "rdma"}, "settings", "fail", "MX_TRANSPORT"),
    ],
)
def test_doctor_names_what_is_wrong(start_registry, monkeypatch, env, name, status, cause):
    monkeypatch.setattr("modelexpress.registry.client.connection._RETRY_SECONDS", 0)
    monkeypatch.setenv("MX_SERVER_ADDRESS", start_registry(env={"MX_AUTH_TOKEN": "right"}).address)
    for variable, value in env.items():
        monkeypatch.setenv(variable, value)
    check = next(check for check in doctor._checks() if check.status != "ok")
    assert (check.name, check.status) == (name, status) and cause in check.detail


def test_doctor_tries_the_certificate_as_a_peer_would(tmp_path):
    folder = certificates(tmp_path, trustme.CA(), names=["127.0.0.1"])
    check = doctor._tls(mx.Settings(tls_dir=folder))
    assert check.status == "fail" and "modelexpress-peer" in check.detail


def test_doctor_on_made_up_rdma_hosts():
    ports = [Port("mlx5_0:1", 400, Path())]
    assert doctor.locked_memory(ports, 8 << 20, may_lock_any=False).status == "warn"
    assert doctor.locked_memory(ports, 8 << 20, may_lock_any=True).status == "ok"
    assert doctor.locked_memory(ports, resource.RLIM_INFINITY, may_lock_any=False).status == "ok"
    assert doctor.transport(mx.Settings(), True, ports).detail.startswith("auto takes nixl")
    assert doctor.transport(mx.Settings(), False, ports).detail == "auto takes tcp"
    assert doctor.transport(mx.Settings(transport="nixl"), True, []).status == "warn"


def scrape(port):
    """Sums over processes, by name and the other labels' values."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    assert len({family.name for family in families}) == len(families)
    sums = Counter()
    for sample in (sample for family in families for sample in family.samples):
        sums[" ".join([sample.name, *(v for k, v in sorted(sample.labels.items()) if k != "process")])] += sample.value
    return sums


def test_one_port_shows_every_rank_of_a_pod_and_outlives_any_of_them(registry, spawn):
    port = free_port()
    settings = {"metrics_port": port, "worker_host": "127.0.0.1", "transport": "tcp", "max_upload_rate": "6MB/s"}
    first, second, third = (spawn(Worker, **settings) for _ in range(3))
    finish_all([first, second, third])
    first.load(1)
    second.begin("load")
    wait_until(lambda: scrape(port)["mx_leases"] == scrape(port)["mx_loading pulling"] == 1)
    (nbytes,) = second.finish().bytes_by_source.values()
    seen = scrape(port)
    assert seen["mx_loads_total storage no_source"] == seen["mx_loads_total peer none"] == 1
    assert seen["mx_pulled_bytes_total tcp"] == seen["mx_loaded_bytes_total peer"] == nbytes
    assert seen["mx_load_bytes_per_second peer"] > 0 and seen["mx_shares"] == 2
    wait_until(lambda: scrape(port)["mx_served_bytes_total tcp"] == nbytes)

    first.kill()
    second.flip_a_bit()
    third.load(1)
    seen = scrape(port)
    assert seen["mx_loads_total storage source_failed"] == seen["mx_digest_failures_total"] == 1
    assert not any(seen[f"mx_loading {state}"] for state in ("waiting", "pulling", "storage"))
    assert seen["mx_failovers_total"] >= 1 and "mx_loads_total storage no_source" not in seen
    wait_until(lambda: scrape(port)["mx_leases"] == 0)


def test_a_taken_metrics_port_costs_only_a_warning(registry, new_peer, caplog):
    peer = new_peer(metrics_port=registry.port, worker_host="127.0.0.1")
    assert peer.load(IDENTITY, rank=0, weights=random_weights(0), fallback=lambda: None).origin == "storage"
    assert "MX_METRICS_PORT" in caplog.text


@pytest.mark.parametrize(
    ("enabled", "port", "expected"), [("", "", None), ("1", "", 9), ("", "7", 7), ("true\r", "7", 7), ("0", "7", None)]
)
def test_when_metrics_are_on(monkeypatch, enabled, port, expected):
    monkeypatch.setenv("MX_METRICS_ENABLED", enabled)
    monkeypatch.setenv("MX_METRICS_PORT", port)
    assert mx.Settings().port_for_metrics(9) == expected


def test_the_registrys_labels_do_not_grow_with_its_records(start_registry, valkey, monkeypatch):
    port = free_port()
    monkeypatch.setenv(
        "MX_SERVER_ADDRESS", start_registry(store=valkey.url, env={"MX_METRICS_PORT": str(port)}).address
    )
    publish(IDENTITY)
    before = scrape(port)
    for number in range(5):
        publish(mx.SourceIdentity(model_name=f"model{number}"), f"w{number}")
    wait_until(lambda: scrape(port)["mx_registry_records"] == 6)
    after = scrape(port)
    assert after.keys() == before.keys() and after["mx_registry_calls_total OK PublishMetadata"] == 6
    assert after["mx_registry_store_up"] == 1
    valkey.kill()
    wait_until(lambda: not scrape(port)["mx_registry_store_up"])
