"""What the commands show of a running fleet."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
import subprocess
import sys

import pytest

import modelexpress as mx
from modelexpress.cli import doctor
from modelexpress.errors import RegistryError
from modelexpress.registry import labels
from modelexpress.registry.client.connection import for_commands
from modelexpress.version import VERSION
from tests.cli.test_visibility import EP, command, publish
from tests.load.test_fleet import cold_start, full_source  # noqa: F401
from tests.support.processes import MODELEXPRESS, finish_all, fork_command, wait_until
from tests.support.workers import IDENTITY, listed_loads, random_weights


def test_sources_shows_a_cold_start_and_then_who_loaded_from_whom(registry, spawn, tmp_path):
    fleet = cold_start(spawn, tmp_path)
    owner = wait_until(lambda: next((load for load in listed_loads() if load["bytes"]), None))
    text = command("sources")
    assert "cold start, 1 reading storage, 2 waiting" in text and text.count(f"waiting for {owner['replica']}") == 2
    assert re.search(rf"{owner['address']} +{VERSION} +\d+ s +reading storage, about \d", text)

    (tmp_path / "done").touch()
    reports = finish_all(fleet)
    wait_until(lambda: not listed_loads())
    (source,) = json.loads(command("sources", "--json", IDENTITY.mx_source_id.upper()))["sources"]
    workers = source["shards"][0]["workers"]
    shown = sorted((worker["load_seconds"], sorted(worker["bytes_by_source"].items())) for worker in workers)
    assert shown == sorted((round(report.seconds, 2), sorted(report.bytes_by_source.items())) for report in reports)
    text = command("sources")
    for worker in workers:
        assert re.search(rf"{worker['worker_id']} +127.0.0.1:\d+ +{VERSION} +\d+ s +serving, from ", text)


@pytest.mark.parametrize("text", ["", "nan", "[1]", '{"a": "b"}', '{"a": Infinity}', "[" * 1000])
def test_labels_that_another_client_wrote_cannot_break_the_listing(registry, text):
    publish(IDENTITY, **dict.fromkeys([labels.SINCE, labels.SECONDS, labels.SOURCES], text))
    assert "1 whole replica" in command("sources")


def test_wait_returns_once_there_are_enough_whole_replicas(registry, stack):
    for rank in range(3):
        publish(EP, f"w{rank}", rank)
    waiting = subprocess.Popen([*MODELEXPRESS, "sources", "--wait", "1"], stderr=subprocess.PIPE, text=True)
    stack.callback(waiting.kill)
    assert "has 0 of 1 whole replica(s)" in waiting.stderr.readline()
    publish(EP, "w3", 3)
    assert waiting.wait(20) == 0
    result = fork_command("sources", "--wait", 2, "--timeout", 0)
    assert result.returncode == 1 and "has 1 of 2" in result.stderr


def test_the_old_version_of_a_model_does_not_count_towards_the_new(registry, new_peer):
    new = dataclasses.replace(IDENTITY, revision="r2")
    for identity in (IDENTITY, IDENTITY, new):
        new_peer(transport="tcp").share(identity, 0, random_weights(1))
    with pytest.raises(RegistryError, match=f"{new.mx_source_id}.* 1 of 2"):
        command("sources", "org/model", "--wait", 2, "--timeout", 0)
    assert "2 whole replica" in command("sources", IDENTITY.mx_source_id, "--wait", 2, "--timeout", 0)
    with pytest.raises(RegistryError, match="no such model"):
        command("sources", "another", "--wait", 1, "--timeout", 0)


def test_a_model_with_a_longer_name_neither_opens_nor_blocks_the_gate(registry):
    publish(dataclasses.replace(IDENTITY, model_name="org/model-base"), "base")
    with pytest.raises(RegistryError, match="no such model"):
        command("sources", "org/model", "--wait", 1, "--timeout", 0)
    assert "1 whole replica" in command("sources", "base", "--wait", 1, "--timeout", 0)
    for name in "ab":
        publish(IDENTITY, name)
    for name in ("org/model", "Model", "org/model/"):
        assert "2 whole replica" in command("sources", name, "--wait", 2, "--timeout", 0)


def test_doctor_does_not_blame_the_network_for_a_source_that_is_busy(full_source):  # noqa: F811
    (lease, *_), _ = full_source
    lease.report("tcp", 0)
    with contextlib.closing(for_commands(mx.Settings())) as connection:
        check = doctor._peer(connection, mx.Settings())
    assert check.status == "warn" and "limit of 32 readers" in check.detail and "Allow traffic" not in check.detail


def test_doctor_reads_from_a_peer_and_names_the_port_that_it_cannot_reach(registry, new_peer):
    def check():
        with contextlib.closing(for_commands(mx.Settings())) as connection:
            return doctor._peer(connection, mx.Settings())

    assert check().status == "warn"
    (peer := new_peer(transport="tcp")).share(IDENTITY, 0, random_weights(1))
    assert check() == ("peer", "ok", f"read from {peer._worker.server.endpoint}")
    peer._worker.transports.tcp.close()
    assert check().status == "fail" and f"data port {peer._worker.transports.tcp.port}" in check().detail
    peer._worker.server.close()
    assert check().status == "fail" and "MX_WORKER_GRPC_PORT" in check().detail


def test_version_and_flags():
    assert command("--version") == f"modelexpress {importlib.metadata.version('modelexpress')}\n"
    assert re.search(r"--json +Print JSON", command("sources", "--help"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "missing", "extra"),
    [(["identity", "org/model"], "vllm", "vllm"), (["selftest"], "torch", "nixl")],
)
def test_a_missing_extra_is_named(arguments, missing, extra):
    script = f"import sys; sys.modules[{missing!r}] = None; from modelexpress.cli.app import main; main()"
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and f".[{extra}]" in result.stderr and "Traceback" not in result.stderr


def test_a_timeout_may_have_a_unit(registry):
    assert fork_command("drain", "--pid", os.getpid(), "--timeout=2m").returncode == 0
    assert "gave up after --timeout 0.1 s" in fork_command("sources", "--wait=1", "--timeout=100ms").stderr
    assert "--timeout soon is invalid" in fork_command("drain", "--timeout=soon").stderr
