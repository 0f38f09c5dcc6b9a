"""The Kubernetes examples' real container arguments, through vLLM's own parser and our identity code."""

import contextlib
import json
import os
import subprocess
import sys
from collections import defaultdict

import pytest

from modelexpress.cli.verify.replica import Replica
from modelexpress.identity.topology import Topology
from tests.engines.vllm.servers.test_verify import SERVE, SMALL
from tests.support.manifests import Installation, render, replica_of
from tests.support.processes import free_port, run_command

pytestmark = [pytest.mark.vllm, pytest.mark.manifests]

TP1, TP2, DP2, EP = "-tp=1", "-tp=2", "-dp=2", "--enable-expert-parallel"
NO_EP, PP1 = "--no-enable-expert-parallel", "-pp=1"
# What users make of an example: its name, the flags that they add, the expert-parallel size and the distinct shards.
LAYOUTS = {
    "single": ("one-node", [TP1, NO_EP], 1, 1),
    "tp2": ("one-node", [TP2, NO_EP], 1, 2),
    "dp2": ("one-node", [TP1, DP2, NO_EP], 1, 1),
    "ep2": ("one-node", [TP2, EP], 2, 2),
    "dp2-ep": ("one-node", [TP1, DP2, EP], 2, 2),
    "tp2-two-nodes": ("leader-worker-set", [TP2, PP1, NO_EP], 1, 2),
}


@pytest.fixture
def resolve(config_of):
    from modelexpress.engines.vllm.identity import command

    def resolve(pod, model, *flags):
        assert pod.container["command"] == ["vllm", "serve"] and "--load-format=modelexpress" in pod.args
        return command.resolve(config_of(model, *pod.args[1:], *flags))

    return resolve


@pytest.fixture
def full_size(tmp_path, monkeypatch):
    """A config with the shape of the examples' model, which is the default of its class, and no weights."""
    import transformers

    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    options = {"architectures": ["DeepseekV3ForCausalLM"], "dtype": "bfloat16", "quantization_config": blocks}
    transformers.DeepseekV3Config(**options).save_pretrained(tmp_path)
    monkeypatch.setenv("MX_MODEL_REVISION", "1")
    return tmp_path


def shards(topology):
    return len(set(map(topology.worker_rank, topology.positions())))


@pytest.mark.parametrize(("name", "gpus"), [("one-node", 8), ("leader-worker-set", 16)])
def test_an_examples_pods_share_an_id_and_have_a_gpu_for_each_shard(name, gpus, resolve, full_size):
    import vllm.envs

    replica, ids = replica_of(name), set()
    for pod in replica:
        identity, topology = resolve(pod, full_size)
        assert (identity.expert_parallel_size, identity.quantization, shards(topology)) == (8, "fp8", gpus)
        assert {key for key in pod.env if key.startswith("VLLM_")} <= vllm.envs.environment_variables.keys()
        ids.add(identity.mx_source_id)
    assert len(ids) == 1 and sum(pod.container["resources"]["limits"]["nvidia.com/gpu"] for pod in replica) == gpus


@pytest.fixture
def resolve_layout(resolve, checkpoint):
    def resolve_layout(layout, kind=None):
        name, flags, _, _ = LAYOUTS[layout]
        return [
            resolve(pod, checkpoint(kind or ("moe" if EP in flags else "dense")), *flags) for pod in replica_of(name)
        ]

    return resolve_layout


def check_layout(layout, resolve_layout):
    resolved = resolve_layout(layout)
    for identity, topology in resolved:
        assert identity.expert_parallel_size == LAYOUTS[layout][2]
        assert shards(topology) == LAYOUTS[layout][3]
    assert len({identity.mx_source_id for identity, _ in resolved}) == 1


def sharing_an_id(resolve_layout, kind=None):
    layouts = defaultdict(list)
    for layout in sorted(LAYOUTS):
        layouts[resolve_layout(layout, kind)[0][0].mx_source_id].append(layout)
    return [group for group in layouts.values() if len(group) > 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_of_the_examples_have_the_expected_size_and_shards(layout, resolve_layout):
    check_layout(layout, resolve_layout)


def test_manifests_share_an_id_only_where_their_ranks_hold_the_same_bytes(resolve_layout):
    assert sharing_an_id(resolve_layout) == [["dp2", "single"], ["tp2", "tp2-two-nodes"]]
    # With one MoE model for all, only the parallel flags can tell them apart.
    assert sharing_an_id(resolve_layout, "moe") == [["tp2", "tp2-two-nodes"]]


@pytest.mark.parametrize("constant", [0, 1])
def test_a_constant_expert_parallel_size_is_caught(resolve_layout, monkeypatch, constant):
    monkeypatch.setattr(Topology, "ep", constant)
    for layout in ("ep2", "dp2-ep"):
        with pytest.raises(AssertionError, match=f"assert {constant} == 2"):
            check_layout(layout, resolve_layout)
    assert ["ep2", "tp2", "tp2-two-nodes"] in sharing_an_id(resolve_layout, "moe")


@pytest.mark.xdist_group("servers")
@pytest.mark.generates
@pytest.mark.parametrize(
    ("name", "kind", "flags", "distinct"),
    [
        ("one-node", "moe", [TP2], 2),
        ("one-node", "dense", [TP1, DP2, NO_EP], 1),
        ("leader-worker-set", "moe", [TP2, PP1], 2),
    ],
    ids=["ep2", "dp2", "two-nodes"],
)
@pytest.mark.sweep
def test_the_commands_run(name, kind, flags, distinct, checkpoint, resolve, stack, tmp_path):
    """With a tiny model and two ranks, on loopback, against the chart's own registry."""
    from tests.cli.test_visibility import scrape

    installed = Installation(stack, tmp_path, render())
    leader, *others = replica_of(name, installed.items)
    answers = []
    for role in ("source", "target"):
        env = {**os.environ, **SERVE, **installed.worker_env(leader)}
        added = [*flags, *SMALL[:3], f"--master-port={free_port()}"]
        for pod in others:
            command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", checkpoint(kind), *pod.args[1:]]
            process = stack.enter_context(subprocess.Popen([*command, *added], env=env | pod.injected))
            stack.callback(process.terminate)
        arguments = [str(checkpoint(kind)), *leader.args[1:], *added, *SMALL[3:]]
        replica = Replica(arguments, env, tmp_path / f"{role}.log", "")
        stack.enter_context(contextlib.closing(replica)).wait_until_ready(280, lambda: None)
        reply = replica.request(
            "/v1/completions", {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "logprobs": 0}
        )
        answers.append(reply["choices"][0]["logprobs"])
    assert answers[0] == answers[1] and scrape(env["MX_METRICS_PORT"])["mx_loads_total peer none"] == 2

    (source,) = json.loads(run_command("sources", "--json", env=installed.env).stdout)["sources"]
    assert source["mx_source_id"] == resolve(leader, checkpoint(kind), *flags)[0].mx_source_id
    assert len(source["shards"]) == distinct and not source["missing_ranks"]
