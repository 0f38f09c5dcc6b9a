import contextlib
import dataclasses
import functools
import logging
import os
import signal
import socket
import sys
import threading

import pytest
import torch
from torch import nn

import modelexpress as mx
from modelexpress import p2p_pb2
from modelexpress.errors import SettingsError, SourceError
from modelexpress.pull.peer_client import Source
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.client.trust import Trust
from modelexpress.registry.stores.memory_store import MemoryStore
from modelexpress.serve import share
from tests.support.processes import wait_until
from tests.support.workers import IDENTITY, Worker, fill, random_weights, same

each_transport = pytest.mark.parametrize("transport", ["tcp", "nixl"])


def ready(registry):
    with contextlib.closing(mx.MxClient(registry.address)) as client:
        return list(client.list_sources(status_filter=p2p_pb2.SOURCE_STATUS_READY).instances)


def endpoint(registry, ref):
    return mx.MxClient(registry.address).get_metadata(ref.mx_source_id, ref.worker_id).worker.worker_grpc_endpoint


@each_transport
@pytest.mark.slow
def test_storage_then_a_peer_then_that_peers_peer(registry, spawn, transport):
    first, second, third = (spawn(Worker, transport=transport) for _ in range(3))
    report = first.load(seed=1)
    assert (report.origin, report.reason, report.bytes_by_source) == ("storage", "no source has this id and rank", {})
    (source,) = ready(registry)

    report = second.load()
    assert (report.origin, report.reason, report.transport) == ("peer", "", transport) and report.seconds > 0
    assert report.bytes_by_source == {source.worker_id: sum(t.numel() for t in random_weights(0).values())}

    first.leave()
    assert first.process.exitcode == 0 and source.worker_id not in [ref.worker_id for ref in ready(registry)]
    assert third.load().origin == "peer" and second.holds(1) and third.holds(1)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_gpu_weights(registry, new_peer, transport):
    source, target = random_weights(1, device="cuda"), random_weights(0, device="cuda")
    new_peer(transport=transport).share(IDENTITY, rank=0, weights=source)
    assert new_peer(transport=transport).load(IDENTITY, rank=0, weights=target).origin == "peer"
    assert same(source, target)


def test_only_the_same_id_and_rank_match(registry, new_peer):
    source = new_peer()
    for rank in (0, 1):
        source.share(IDENTITY, rank=rank, weights=random_weights(rank + 1))
    weights = random_weights(0)
    new_peer().load(IDENTITY, rank=1, weights=weights)
    assert same(weights, random_weights(2))
    for identity, rank in [(IDENTITY, 2), (dataclasses.replace(IDENTITY, expert_parallel_size=2), 0)]:
        with pytest.raises(mx.LoadError, match="no source has this id and rank"):
            new_peer().load(identity, rank=rank, weights=weights)


@pytest.mark.slow
def test_a_transformers_model_from_a_folder_fills_one_built_from_its_config(registry, new_peer, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    source, target = AutoModelForCausalLM.from_pretrained(tmp_path), AutoModelForCausalLM.from_config(config).eval()
    new_peer().share(IDENTITY, rank=0, weights=source)
    new_peer().load(IDENTITY, rank=0, weights=target)
    tokens = torch.arange(8)[None]
    assert torch.equal(source(tokens).logits, target(tokens).logits)


def test_each_load_logs_one_line(registry, new_peer, caplog):
    caplog.set_level(logging.INFO, "modelexpress")
    for _ in range(2):
        new_peer(transport="tcp").load(IDENTITY, rank=0, weights=random_weights(0), fallback=lambda: None)
    from_storage, from_peer = caplog.messages
    assert f"origin=storage id={IDENTITY.mx_source_id} rank=0" in from_storage and 'reason="no source' in from_storage
    assert "origin=peer" in from_peer and 'bytes="6.29 MB"' in from_peer and "rate=" in from_peer


def test_without_a_registry_setting(new_peer):
    weights = random_weights(0)
    report = new_peer().load(IDENTITY, rank=0, weights=weights, fallback=lambda: fill(weights, 1))
    assert (report.origin, report.reason) == ("storage", "MX_SERVER_ADDRESS is not set")
    with pytest.raises(SettingsError, match="MX_SERVER_ADDRESS is not set"):
        new_peer().share(IDENTITY, rank=0, weights=weights)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["gone", "frozen"])
@pytest.mark.slow
def test_an_unreachable_registry_delays_a_start_by_at_most_5_seconds(registry, new_peer, monkeypatch, fate):
    """It adds up the deadlines of the start's calls and waits, since a busy host would add to a measured time."""
    allowed, patience, call, starter = [], Connection.patience.fget, Connection._call, threading.current_thread()

    def allow(seconds):
        if threading.current_thread() is starter:
            allowed.append(seconds)
        return seconds

    def call_and_note(self, stub, method, request, timeout):
        return call(self, stub, method, request, timeout and allow(timeout))

    def note_patience(self):
        only_compares = sys._getframe(1).f_code.co_name == "_ask_while_waiting"
        return patience(self) if only_compares else allow(patience(self))

    monkeypatch.setattr(Connection, "patience", property(note_patience))
    monkeypatch.setattr(Connection, "_call", call_and_note)
    registry.signal(fate)
    peer = new_peer(transport="tcp")
    for rank in (0, 1):  # As a model and its draft would.
        report = peer.load(IDENTITY, rank=rank, weights={"w": torch.zeros(1)}, fallback=lambda: None)
        assert report.origin == "storage" and f"the registry at {registry.address} is unreachable" in report.reason
    assert 0 < sum(allowed) <= 5


@pytest.mark.slow
def test_a_source_appears_in_a_late_registry_and_again_after_it_restarts(registry, start_registry, new_peer):
    registry.kill()
    new_peer(heartbeat_interval_secs=0.1).share(IDENTITY, rank=0, weights=random_weights(1))
    for _ in range(2):
        registry = start_registry(port=registry.port)
        wait_until(lambda: ready(registry))  # noqa: B023
        with mx.Peer() as peer:
            assert peer.load(IDENTITY, rank=0, weights=random_weights(0)).origin == "peer"
        registry.kill()


def tell_the_time_by(file):
    MemoryStore.now = lambda self: file.stat().st_mtime


def test_heartbeats_keep_a_source_listed_and_a_killed_one_expires(start_registry, spawn, tmp_path):
    (clock := tmp_path / "clock").touch()
    registry = start_registry(
        env={"MX_HEARTBEAT_TIMEOUT_SECS": "100"}, prepare=functools.partial(tell_the_time_by, clock)
    )
    source = spawn(Worker, server_address=registry.address, heartbeat_interval_secs=0.1, transport="tcp")
    source.share(1)
    for _ in range(3):
        now = int(clock.stat().st_mtime) + 60
        os.utime(clock, (now, now))
        assert len(ready(registry)) == 1
        wait_until(lambda: ready(registry)[0].updated_at == 1000 * now)  # noqa: B023
    source.kill()
    wait_until(lambda: os.utime(clock, (clock.stat().st_mtime + 1,) * 2) or not ready(registry))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
@pytest.mark.slow
def test_a_source_that_is_listed_but_silent_is_passed_over(registry, spawn, fate):
    silent, target = spawn(Worker), spawn(Worker)
    silent.share(1)
    silent.signal(fate)
    report = target.load(seed=1)
    assert report.origin == "storage" and "did not answer" in report.reason
    assert spawn(Worker).load().origin == "peer"


def test_a_record_that_points_at_another_worker_is_refused(registry, new_peer):
    new_peer().share(IDENTITY, rank=0, weights=random_weights(1))
    (ref,) = ready(registry)
    other = dataclasses.replace(IDENTITY, revision="r2")
    worker = p2p_pb2.WorkerMetadata(status=p2p_pb2.SOURCE_STATUS_READY, worker_grpc_endpoint=endpoint(registry, ref))
    for worker_id in (ref.worker_id, "a dead worker"):
        mx.MxClient().publish_metadata(other, worker, worker_id)
    with pytest.raises(mx.LoadError, match="holds another shard") as caught:
        new_peer().load(other, rank=0, weights=random_weights(0))
    assert "another worker now has its port" in str(caught.value)


def test_closing_revokes_a_lease_and_waits_for_the_reader(registry, new_peer, monkeypatch):
    monkeypatch.setattr(share, "_REVOKE_SECONDS", 300)
    peer = new_peer()
    peer.share(IDENTITY, rank=0, weights=random_weights(1))
    (ref,) = ready(registry)
    closer = threading.Thread(target=peer.close)
    with Source(ref.worker_id, endpoint(registry, ref), Trust(mx.Settings())).lease() as (_, availability, _):
        closer.start()
        with pytest.raises(SourceError, match="it withdrew"):
            list(availability)
        closer.join(0.3)
        assert closer.is_alive() and not ready(registry)
    closer.join(60)
    assert not closer.is_alive()


@pytest.mark.slow
def test_a_reader_that_never_leaves_does_not_hold_up_an_exit(registry, spawn):
    source = spawn(Worker, transport="tcp")
    source.share(1)
    (ref,) = ready(registry)
    with Source(ref.worker_id, endpoint(registry, ref), Trust(mx.Settings())).lease():
        source.leave()
        assert source.process.exitcode == 0


def test_a_source_with_a_token_serves_only_readers_that_have_it(registry, new_peer):
    new_peer(auth_token="secret").share(IDENTITY, rank=0, weights=random_weights(1))
    with pytest.raises(mx.LoadError, match="MX_AUTH_TOKEN"):
        new_peer(auth_token="wrong").load(IDENTITY, rank=0, weights=random_weights(0))
    assert new_peer(auth_token="secret").load(IDENTITY, rank=0, weights=random_weights(0)).origin == "peer"


def test_ranks_of_one_host_count_up_from_a_base_port(registry, new_peer):
    with socket.create_server(("127.0.0.2", 0)) as taken:
        base = taken.getsockname()[1]
        for rank in (0, 1):
            new_peer(worker_host="127.0.0.2", worker_grpc_port=base).share(IDENTITY, rank=rank, weights={})
        assert {endpoint(registry, ref) for ref in ready(registry)} == {f"127.0.0.2:{base + n}" for n in (1, 2)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rank": -1}, "rank must be"),
        ({"identity": "5a5f555570065064"}, "identity must be"),
        ({"weights": [torch.zeros(1)]}, "weights must be"),
        ({"weights": {"w": [0.0]}}, "'w' maps to"),
        ({"fallback": "path"}, "fallback must be"),
    ],
)
def test_bad_arguments(new_peer, arguments, cause):
    with pytest.raises(SettingsError, match=cause):
        new_peer().load(**{"identity": IDENTITY, "rank": 0, "weights": {}, **arguments})


def test_a_model_with_no_memory_and_a_closed_peer_are_refused(registry, new_peer):
    peer = new_peer()
    with pytest.raises(mx.LoadError, match="meta device"):
        peer.load(IDENTITY, rank=0, weights=nn.Linear(2, 2, device="meta"))
    peer.close()
    with pytest.raises(SettingsError, match="closed"):
        peer.share(IDENTITY, rank=0, weights={})


def test_a_failing_fallback_raises_and_shares_nothing(registry, new_peer):
    with pytest.raises(FileNotFoundError):
        new_peer().load(IDENTITY, rank=0, weights=random_weights(0), fallback=lambda: torch.load("/none"))
    assert not ready(registry)
