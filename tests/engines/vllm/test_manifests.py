"""The manifests' real container arguments, through vLLM's own parser and our identity code."""

import contextlib
import json
import os
from collections import defaultdict

import pytest

from modelexpress.cli.replica import Replica
from modelexpress.identity.topology import Topology
from tests.engines.vllm.test_verify import SERVE, SMALL
from tests.support.manifests import LAYOUTS, SECRETS, pods, render, start_registry_pods
from tests.support.processes import free_port, run_command

pytestmark = [pytest.mark.vllm, pytest.mark.manifests]


@pytest.fixture
def resolve(config_of):
    from modelexpress.engines.vllm.identity import command

    def resolve(pod, model=None):
        assert pod.container["command"] == ["vllm", "serve"] and "--load-format=modelexpress" in pod.args
        return command.resolve(config_of(model or pod.args[0], *pod.args[1:]))

    return resolve


def declared(layout, name):
    (value,) = {item["metadata"]["annotations"][f"modelexpress/expected-{name}"] for item in render(f"vllm/{layout}")}
    return int(value)


def check_layout(layout, resolve):
    ids = set()
    for role in ("source", "target"):
        replica = pods(f"vllm/{layout}", role=role)
        for pod in replica:
            identity, topology = resolve(pod)
            assert identity.expert_parallel_size == declared(layout, "expert-parallel-size")
            assert len(set(map(topology.worker_rank, topology.positions()))) == declared(layout, "shards")
            ids.add(identity.mx_source_id)
        assert sum(pod.container["resources"]["limits"]["nvidia.com/gpu"] for pod in replica) == len(
            topology.positions()
        )
    assert len(ids) == 1


def sharing_an_id(resolve, model=None):
    layouts = defaultdict(list)
    for layout in LAYOUTS:
        layouts[resolve(pods(f"vllm/{layout}")[0], model)[0].mx_source_id].append(layout)
    return [group for group in layouts.values() if len(group) > 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_source_and_target_match_each_other_and_what_the_manifest_declares(layout, resolve):
    check_layout(layout, resolve)


def test_dense_dp2_has_one_shard_and_ep2_has_two():
    assert (declared("dp2", "shards"), declared("ep2", "shards")) == (1, 2)


def test_manifests_share_an_id_only_where_their_ranks_hold_the_same_bytes(resolve, checkpoint):
    assert sharing_an_id(resolve) == [["dp2", "single"], ["tp2", "tp2-two-nodes"]]
    # With one MoE model for all, only the parallel flags can tell them apart.
    assert sharing_an_id(resolve, checkpoint("moe")) == [["tp2", "tp2-two-nodes"]]


@pytest.mark.parametrize("constant", [0, 1])
def test_a_constant_expert_parallel_size_is_caught(resolve, checkpoint, monkeypatch, constant):
    monkeypatch.setattr(Topology, "ep", constant)
    for layout in ("ep2", "dp2-ep"):
        with pytest.raises(AssertionError, match=f"assert {constant} == 2"):
            check_layout(layout, resolve)
    assert ["ep2", "tp2", "tp2-two-nodes"] in sharing_an_id(resolve, checkpoint("moe"))


@pytest.mark.xdist_group("servers")
@pytest.mark.generates
@pytest.mark.parametrize(("layout", "kind"), [("ep2", "moe"), ("dp2", "dense")])
@pytest.mark.sweep
def test_the_commands_run(layout, kind, checkpoint, resolve, stack, tmp_path):
    """With a tiny model, on loopback, against the registry's own manifests."""
    from tests.cli.test_visibility import scrape

    registry, _, _ = start_registry_pods(stack, tmp_path)
    answers = []
    for role in ("source", "target"):
        (pod,), port = pods(f"vllm/{layout}", role=role), free_port()
        env = pod.local_env(tmp_path, **{"modelexpress-registry:8001": registry.address, "9402": str(port)})
        env = {**os.environ, **SERVE, **env, "MX_WORKER_HOST": "127.0.0.1"}
        replica = Replica([str(checkpoint(kind)), *pod.args[1:], *SMALL], env, tmp_path / f"{role}.log", "")
        stack.enter_context(contextlib.closing(replica)).wait_until_ready(280, lambda: None)
        reply = replica.request(
            "/v1/completions", {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "logprobs": 0}
        )
        answers.append(reply["choices"][0]["logprobs"])
    assert answers[0] == answers[1] and scrape(port)["mx_loads_total peer none"] == 2

    listing = run_command(
        "sources", "--json", env={"MX_SERVER_ADDRESS": registry.address, "MX_AUTH_TOKEN": SECRETS["token"]}
    )
    (source,) = json.loads(listing.stdout)["sources"]
    assert source["mx_source_id"] == resolve(pod, checkpoint(kind))[0].mx_source_id
    assert len(source["shards"]) == declared(layout, "shards") and not source["missing_ranks"]
