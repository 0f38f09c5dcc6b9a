"""One contract, held against both stores, through the services that use them."""

import asyncio
import json
import types

import pytest

from modelexpress import limits
from modelexpress import p2p_pb2 as pb
from modelexpress.errors import LimitError
from modelexpress.registry import labels
from modelexpress.registry.server import app as server
from modelexpress.registry.server.records import P2pService
from modelexpress.registry.server.swarms import SwarmService
from modelexpress.registry.stores.memory_store import MemoryStore
from modelexpress.registry.stores.redis_store import RedisStore
from modelexpress.swarm.members import MOST_READERS
from modelexpress.swarm.recovery import Recovery
from modelexpress.wire import swarm_pb2
from tests.support.processes import ROOT

MOST = 40
TAKE, RELEASE = swarm_pb2.ClaimRequest.TAKE, swarm_pb2.ClaimRequest.RELEASE
COMPLETE, GONE = swarm_pb2.SyncRequest.COMPLETE, swarm_pb2.SyncRequest.GONE


class Calls:
    """Registries on one store, which take turns to answer, with a clock that the test moves."""

    def __init__(self, stores):
        self.now, self.stores, self._turn = 1000.0, stores, 0
        self._loop = asyncio.new_event_loop()
        self.run = self._loop.run_until_complete
        for store in stores:
            store.now = lambda: self.now
        self._recovery = Recovery(lambda: 0)
        self.p2p = P2pService(stores[0], 90, self._recovery)

    def close(self):
        for store in self.stores:
            self.run(store.close())
        self._loop.close()

    def begin(self, method, **fields):
        self._turn += 1
        store = self.stores[self._turn % len(self.stores)]
        messages, service = (
            (pb, P2pService(store, 90, self._recovery))
            if hasattr(P2pService, method)
            else (swarm_pb2, SwarmService(store, self._recovery))
        )
        request = swarm_pb2.LoadStatus if method == "ReportLoad" else getattr(messages, f"{method}Request")
        return getattr(service, method)(request(**fields), types.SimpleNamespace(time_remaining=lambda: None))

    def __call__(self, method, **fields):
        return self.run(self.begin(method, **fields))

    def publish(self, worker_id, model="m", rank=0, status=pb.SOURCE_STATUS_READY, **extras):
        self.now += 1
        identity = pb.SourceIdentity(model_name=model, extra_parameters=extras)
        worker = pb.WorkerMetadata(worker_rank=rank, status=status, topology={labels.MANIFEST: "x"})
        return self("PublishMetadata", identity=identity, worker=worker, worker_id=worker_id).mx_source_id

    def listed(self, **filters):
        return [ref.worker_id for ref in self("ListSources", **filters).instances]

    def sync(self, worker_id, **fields):
        fields = {"mx_source_id": "id", "manifest_id": "x", "keep_seconds": 15, **fields}
        return [upstream.worker_id for upstream in self("Sync", worker_id=worker_id, **fields).upstreams]

    def claim(self, owner, **fields):
        return self("Claim", mx_source_id="id", owner=owner, **fields).owner


@pytest.fixture(params=["memory", "redis", "redis 6"])
def calls(request, stack):
    if request.param == "memory":
        calls = Calls([MemoryStore(MOST)])
    else:
        server = request.getfixturevalue("valkey" if request.param == "redis" else "redis_6")
        calls = Calls([RedisStore(server.url, recovery_seconds=0.5, most=MOST) for _ in range(2)])
    stack.callback(calls.close)
    return calls


only_redis = pytest.mark.parametrize("calls", ["redis"], indirect=True)


def test_bad_requests_are_reported_in_the_body(calls):
    good = {"identity": pb.SourceIdentity(model_name="m"), "worker": pb.WorkerMetadata(), "worker_id": "w"}
    for missing in good:
        response = calls("PublishMetadata", **{name: value for name, value in good.items() if name != missing})
        assert not response.success and missing in response.message
    assert not calls("UpdateStatus", mx_source_id="none", worker_id="w").success
    assert not calls("GetMetadata").found
    assert calls.listed() == []


def test_filters_combine_and_the_newest_comes_first(calls):
    calls.publish("a")
    calls.publish("b", rank=1)
    calls.publish("c", model="other", training_step="7", layout_signature="s")
    calls.publish("d", status=pb.SOURCE_STATUS_INITIALIZING)
    calls.publish("a")
    assert calls.listed() == calls.listed(identity=pb.SourceIdentity(dtype="ignored")) == list("adcb")
    assert calls.listed(identity=pb.SourceIdentity(model_name="M"), worker_rank_filter=0) == list("ad")
    assert calls.listed(model_name_filter="m", status_filter=pb.SOURCE_STATUS_READY, limit=1) == ["a"]
    assert calls.listed(min_updated_at=1_004_000) == list("ad")
    assert calls.listed(min_training_step=8) == calls.listed(status_filter=pb.SOURCE_STATUS_UNKNOWN) == []
    (ref,) = calls("ListSources", min_training_step=0).instances
    assert (ref.training_step, ref.layout_signature) == (7, "s")


@pytest.mark.parametrize("status", pb.SourceStatus.values())
def test_every_status_expires_and_is_collected(calls, status):
    source_id = calls.publish("quiet", status=status)
    calls.publish("alive")
    for seconds, stale, kept in [(80, status == pb.SOURCE_STATUS_STALE, True), (20, True, True), (3600, False, False)]:
        calls.now += seconds
        calls("UpdateStatus", mx_source_id=source_id, worker_id="alive", status=pb.SOURCE_STATUS_READY)
        calls.run(calls.p2p.sweep())
        assert calls.listed(status_filter=pb.SOURCE_STATUS_STALE) == ["quiet"] * stale
        assert calls("GetMetadata", mx_source_id=source_id, worker_id="quiet").found == kept
        assert "alive" in calls.listed(status_filter=pb.SOURCE_STATUS_READY)


def test_a_record_comes_back_whole_with_its_latest_heartbeat(calls):
    identity = pb.SourceIdentity(model_name="Modèle/\n\0", extra_parameters={"a": "b"})
    worker = pb.WorkerMetadata(worker_rank=3, nixl_metadata=bytes(range(256)), topology={"line\n": "\n"})
    ids = {"worker_id": "pod/0 ü\n"}
    ids["mx_source_id"] = calls("PublishMetadata", identity=identity, worker=worker, **ids).mx_source_id
    calls.now += 2
    assert calls("UpdateStatus", worker_rank=3, status=pb.SOURCE_STATUS_READY, source_load=0.25, **ids).success
    assert not calls("UpdateStatus", worker_rank=2, status=pb.SOURCE_STATUS_READY, **ids).success
    worker.status, worker.updated_at = pb.SOURCE_STATUS_READY, 1_002_000
    assert calls("GetMetadata", **ids) == pb.GetMetadataResponse(found=True, identity=identity, worker=worker, **ids)
    (ref,) = calls("ListSources", model_name_filter=identity.model_name).instances
    assert (ref.source_load, ref.updated_at, ref.topology) == (0.25, 1_002_000, worker.topology)


def test_a_limit_counts_only_records_that_pass(calls):
    for number in range(30):
        calls.publish(str(number), status=pb.SOURCE_STATUS_READY if number < 3 else pb.SOURCE_STATUS_STALE)
    assert calls.listed(status_filter=pb.SOURCE_STATUS_READY, limit=2) == ["2", "1"]


def test_a_full_store_refuses_new_records_until_old_ones_have_expired(calls):
    assert all(calls.publish(str(number)) for number in range(MOST))
    response = calls("PublishMetadata", identity=pb.SourceIdentity(model_name="m"), worker={}, worker_id="new")
    assert not response.success and "full" in response.message
    assert calls.publish("0")
    calls.now += 60
    assert calls.publish("new") and "0" in calls.listed() and "1" not in calls.listed()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"worker_id": "w" * (limits.STRING_LENGTH + 1)}, "1,025, and the limit is 1,024"),
        ({"identity": {"model_name": "m" * 2000}}, "the length of 'mmm"),
        ({"identity": {"model_name": "m", "revision": "r" * limits.IDENTITY_BYTES}}, "identity's size"),
        ({"worker": {"agent_name": "a" * 2000}}, "the length of 'aaa"),
        ({"worker": {"topology": {str(n): "" for n in range(65)}}}, "number of labels"),
    ],
)
def test_an_oversized_record_is_refused_with_its_limit(calls, fields, cause):
    response = calls("PublishMetadata", **{"identity": {"model_name": "m"}, "worker": {}, "worker_id": "w", **fields})
    assert not response.success and cause in response.message and calls.listed() == []


def test_swarm_calls_have_limits_too(calls):
    with pytest.raises(LimitError, match="1,024"):
        calls.sync("w" * 2000)
    with pytest.raises(LimitError, match="1,024"):
        calls.claim("w" * 2000)
    for number in range(MOST):
        calls.sync(str(number), state=COMPLETE)
    with pytest.raises(LimitError, match="full"):
        calls.sync("new", state=COMPLETE)
    calls.now += 100
    for store in calls.stores:
        calls.run(store.forget_swarms())
    calls.sync("new", state=COMPLETE, endpoint="e")
    assert calls.sync("reader") == calls.sync("reader") == ["new"]


def test_a_sync_is_also_the_heartbeat(calls):
    beat = {"worker_id": "w", "state": COMPLETE, "heartbeat": True}
    assert not calls("Sync", mx_source_id="none", **beat).listed
    source_id = calls.publish("w")
    calls.now += 100
    assert calls.listed(status_filter=pb.SOURCE_STATUS_READY) == []
    assert calls("Sync", mx_source_id=source_id, **beat).listed
    assert calls.listed(status_filter=pb.SOURCE_STATUS_READY) == ["w"]


def test_reader_slots_are_shared_and_come_free(calls):
    calls.sync("source", state=COMPLETE, endpoint="e", keep_seconds=100)
    assert [calls.sync(f"r{n}") for n in range(MOST_READERS + 2)] == [["source"]] * MOST_READERS + [[], []]
    calls.sync("r0", state=GONE)
    assert [calls.sync("a"), calls.sync("b"), calls.sync("c")] == [["source"], [], []]
    calls.now += 20
    assert [calls.sync("b"), calls.sync("c")] == [["source"], ["source"]]


def test_a_reported_source_is_avoided_for_a_while(calls):
    def beat():
        for name in ("good", "bad"):
            calls.sync(name, state=COMPLETE, endpoint="e")

    beat()
    calls.sync("first", failed=["bad"], state=GONE)
    beat()
    assert calls.sync("a") == calls.sync("b") == ["good"]
    calls.now += 61
    beat()
    assert sorted(calls.sync("a")) == sorted(calls.sync("b")) == ["bad", "good"]


def test_loads_are_listed_until_they_end_or_fall_silent(calls):
    for name in ("ending", "dying"):
        calls("ReportLoad", name=name, rank=1, state="PULLING", bytes=5, upstreams=["source"])
    calls("ReportLoad", name="ending", state="ENDED")
    (load,) = calls("Overview").loads
    assert (load.name, load.rank, load.bytes, load.upstreams) == ("dying", 1, 5, ["source"])
    calls.now += 20
    assert not calls("Overview").loads


def test_of_many_that_ask_at_once_one_gets_the_claim_and_one_takes_over(calls):
    async def ask(owners, **fields):
        asking = (calls.begin("Claim", mx_source_id="id", owner=str(owner), action=TAKE, **fields) for owner in owners)
        return {answer.owner for answer in await asyncio.gather(*asking)}

    (first,) = calls.run(ask(range(20)))
    calls.now += 6
    (second,) = calls.run(ask(range(20, 40), take_over=first))
    assert int(first) < 20 <= int(second)
    calls.claim(second, action=RELEASE)
    assert calls.claim("waiter", waiting_for=second) == ""


@only_redis
def test_after_a_flush_only_the_old_owner_gets_a_claim_until_sources_have_had_time_to_return(calls, valkey):
    assert calls.claim("owner") == calls.claim("other") == "owner"
    valkey.command("FLUSHALL")
    calls.stores[1:] = [RedisStore(valkey.url, recovery_seconds=600), calls.stores[1]]
    calls.stores[1].now = lambda: calls.now
    calls.run(calls.stores[1].check())  # A registry that has just started is the first to notice.
    assert calls("Claim", mx_source_id="id", owner="other").recovering
    assert calls.claim("owner", waiting_for="owner") == calls.claim("other") == "owner"
    # The store's own clock ends the recovery, so we check the time that is left and then take it away.
    assert 500_000 < valkey.command("PTTL", "mx:1:recovering") <= 600_000
    valkey.command("PEXPIRE", "mx:1:recovering", 0)
    assert calls("Claim", mx_source_id="another", owner="other").owner == "other"


@only_redis
def test_a_listing_in_several_batches(calls, monkeypatch):
    monkeypatch.setattr("modelexpress.registry.stores.redis_store._BATCH", 4)
    for number in range(10):
        calls.publish(f"ü/{number}")
    assert calls.listed() == [f"ü/{number}" for number in reversed(range(10))]


@only_redis
def test_a_store_that_is_out_of_memory_is_still_swept(calls, valkey, monkeypatch):
    monkeypatch.setattr(server, "_SWEEP_SECONDS", 0)
    calls.publish("w")
    calls.now += 100
    valkey.command("CONFIG", "SET", "maxmemory", 1)
    keeper = server._Keeper(calls.stores[0], 90)
    for _ in range(2):
        calls.run(keeper.look())
    assert calls.listed() == []


@only_redis
def test_sweeping_leaves_nothing_behind(calls, valkey):
    calls.publish("w")
    calls.sync("w", failed=["x"])
    calls.sync("v", state=GONE)
    calls.now += 4000
    calls.run(calls.p2p.sweep())
    calls.run(calls.stores[0].forget_swarms())
    assert valkey.command("KEYS", "*") == [b"mx:1:alive"]


@only_redis
def test_what_format_1_stored_still_opens(calls, valkey):
    for command in json.loads((ROOT / "tests/data/store-v1.json").read_text()):
        valkey.command(*(word.encode("latin-1") for word in command))
    (ref,) = calls("ListSources", identity={"model_name": "m"}, status_filter=pb.SOURCE_STATUS_READY).instances
    record = calls("GetMetadata", mx_source_id=ref.mx_source_id, worker_id="source")
    assert record.worker.topology == {labels.MANIFEST: "x"}
    assert calls.sync("reader") == ["source"] and calls.claim("other") == "owner"
