"""Whole SGLang servers, through their HTTP interface."""

import contextlib
import json
import re

import pytest

import modelexpress as mx
from modelexpress import p2p_pb2
from modelexpress.files.snapshot import Snapshot
from tests.engines.leaving import READER, stop_in_mid_pull
from tests.engines.sglang.ranks import DP_ATTENTION, PEERS
from tests.engines.vllm.checkpoints import make, sealed_and_weightless
from tests.support.hub import COMMIT, REPO
from tests.support.processes import wait_until

pytestmark = pytest.mark.sglang


def origins(server):
    return re.findall(r"loaded: origin=(\w+)", server.log)


def listed(registry):
    with contextlib.closing(mx.MxClient(registry.address)) as client:
        return len(client.list_sources(status_filter=p2p_pb2.SOURCE_STATUS_READY).instances)


def test_a_server_loads_from_a_peer_and_answers_as_one_from_storage(checkpoint, start_registry, serve, tmp_path):
    full, weightless = sealed_and_weightless(checkpoint("moe"), tmp_path)
    flags = [*PEERS, "--modelexpress-config", json.dumps({"url": start_registry().address})]
    expected = serve(full).answers()
    source, target = serve(full, *flags), serve(weightless, *flags, fork=False)
    assert origins(source) + origins(target) == ["storage", "peer"]
    assert source.answers() == target.answers() == expected


def test_with_dp_attention_rank_0_answers_while_rank_1_is_idle(checkpoint, registry, serve):
    expected = serve(checkpoint("moe")).answers()
    source, target = (serve(checkpoint("moe"), *PEERS, *DP_ATTENTION) for _ in range(2))
    assert origins(source) + origins(target) == ["storage"] * 2 + ["peer"] * 2
    answers = target.answers(routed_dp_rank=0)
    assert answers == source.answers(routed_dp_rank=0)
    assert [tokens for tokens, _ in answers] == [tokens for tokens, _ in expected]


@pytest.mark.parametrize("last", ["/update_weights_from_disk", "/begin_weight_update", "/weights_checker"])
def test_a_source_withdraws_for_a_release_and_for_good_for_an_update(checkpoint, registry, serve, last):
    source = serve(checkpoint("dense"), *PEERS)
    bodies = {
        "/update_weights_from_disk": {"model_path": str(checkpoint("dense", 2)), "load_format": "auto"},
        "/weights_checker": {"action": "reset_tensors"},
    }
    steps = [
        ("/release_memory_occupation", {"tags": ["kv_cache"]}, 1),
        ("/release_memory_occupation", {}, 0),
        ("/resume_memory_occupation", {"tags": ["kv_cache"]}, 0),
        ("/resume_memory_occupation", {"tags": ["weights"]}, 1),
        ("/weights_checker", {"action": "snapshot"}, 1),
        (last, bodies.get(last, {}), 0),
    ]
    wait_until(lambda: listed(registry))
    for path, body, expected in steps:
        source.post(path, **body)
        assert listed(registry) == expected, (path, body)


@pytest.mark.compile_cache
def test_a_server_shares_its_caches_once_it_has_warmed_up(checkpoint, registry, serve, tmp_path):
    """SGLang compiles nothing on a CPU, so the entries are made up, in the folders that it chooses."""
    entries = ["deep_gemm/cache/kernel.1/kernel.cubin", "flashinfer/autotune/0.7/sm90/key/rank.json"]
    for entry in entries:
        (path := tmp_path / "source" / entry).parent.mkdir(parents=True)
        path.write_text(entry)

    def host(name, *flags):
        folders = {"SGLANG_CACHE_DIR": "", "SGLANG_DG_CACHE_DIR": "deep_gemm", "TRITON_CACHE_DIR": "triton"}
        folders |= {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TILELANG_CACHE_DIR": "tilelang", "HOME": "home"}
        environment = {variable: str(tmp_path / name / folder) for variable, folder in folders.items()}
        server = serve(checkpoint("dense"), *PEERS, *flags, env={**environment, "MX_ARTIFACT_TRANSFER": "1"})
        return server, [entry for entry in entries if (tmp_path / name / entry).is_file()]

    source, _ = host("source")
    wait_until(lambda: source.log.count("caches shared") == 2)
    assert host("target")[1] == entries
    assert host("other", "--torch-compile-max-bs", 3)[1] == entries[:1]


@pytest.mark.parametrize(
    ("tp", "is_idle"),
    [(1, False), pytest.param(2, False, marks=pytest.mark.sweep), pytest.param(1, True, marks=pytest.mark.sweep)],
)
def test_sigterm_unlists_a_server_and_lets_its_reader_finish(tp, is_idle, registry, serve, start, tmp_path):
    """The pull takes 25 s, and SGLang itself kills its ranks within 20 s. Its own handler comes with a request."""
    model = make("moe", tmp_path / "moe", moe_intermediate_size=768)
    settings = {"MX_MAX_UPLOAD_RATE": str(800_000 // tp), "MX_DRAIN_TIMEOUT": "120", "MX_DRAIN_TIMOUT": "1"}
    source = serve(model, *PEERS, "--tp-size", tp, env=settings)
    if not is_idle:
        source.answers()
    reader = start(model, "--tp-size", tp, size=tp, env=READER, wait=False)
    stop_in_mid_pull(reader, source.process.terminate)
    source.process.join(60)
    assert not source.process.is_alive() and "readers did not finish" not in source.log
    assert "MX_DRAIN_TIMOUT is not a setting" in source.log and "Failed to apply hooks" not in source.log


def test_peers_cannot_be_required_of_a_server_that_would_not_call_our_loader(checkpoint, serve):
    with pytest.raises(RuntimeError, match=r"MX_REQUIRE_PEERS forbids reading storage.*load format is auto"):
        serve(checkpoint("dense"), *PEERS, "--load-format", "auto", env=READER)


@pytest.mark.sweep
def test_an_offline_server_with_an_empty_cache_needs_only_the_name(checkpoint, registry, serve, tmp_path):
    snapshot = Snapshot(REPO, COMMIT, str(tmp_path / "full"))
    for path in checkpoint("dense").iterdir():
        snapshot.add(path.name, [path.read_bytes()], path.stat().st_size)
    snapshot.point("main")
    source = serve(snapshot.path, *PEERS)
    target = serve(REPO, *PEERS, fork=False, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")})
    assert origins(target) == ["peer"] and target.answers() == source.answers()
