"""`modelexpress verify`, with real `vllm serve` processes."""

import re

import pytest

from modelexpress.cli.verify.answers import Answers
from modelexpress.cli.verify.started import judge, place
from modelexpress.wire import peer_pb2
from tests.support.processes import ROOT, run_command

SMALL = ["--enforce-eager", "--max-model-len", "128", "--api-server-count", "1"]
SERVE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "CUDA_VISIBLE_DEVICES": ""}


def rows(output):
    return [[cell.strip() for cell in line.split("│")[1:6]] for line in output.splitlines() if line.startswith("│")]


@pytest.mark.vllm
@pytest.mark.generates
@pytest.mark.xdist_group("servers")
def test_workers_publish_the_id_that_the_identity_command_prints(checkpoint):
    """verify passes only if every worker publishes the id that it printed first."""
    result = run_command("verify", checkpoint("dense"), *SMALL, env=SERVE)
    assert result.returncode == 0 and "PASSED" in result.stdout, result.stdout + result.stderr
    assert [row for row in rows(result.stdout) if row[0] == "target"] == [
        ["target", "0", "whole model", "-", "peer (nixl)"]
    ]


@pytest.mark.vllm
@pytest.mark.generates
@pytest.mark.sweep
def test_the_source_and_the_target_may_have_other_layouts(checkpoint):
    flags = "--source-flags", "-tp 2 -ep", "--target-flags", "-dp 2 -ep"
    result = run_command("verify", checkpoint("moe"), *SMALL, *flags, env=SERVE)
    assert result.returncode == 0 and "PASSED: every rank came from a peer, and" in result.stdout, (
        result.stdout + result.stderr
    )


@pytest.mark.gpu
@pytest.mark.vllm
def test_the_demo_on_gpus(checkpoint, monkeypatch):
    import subprocess

    for name in ("VLLM_TARGET_DEVICE", "VLLM_ENABLE_V1_MULTIPROCESSING", "UCX_NET_DEVICES", "TORCH_COMPILE_DISABLE"):
        monkeypatch.delenv(name)
    result = subprocess.run(["make", "demo", f"MODEL={checkpoint('moe')}"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "PASSED" in result.stdout, result.stdout + result.stderr


def verdict(origin="peer", source_id="id", tokens=("a", "b"), logprobs=(-1.0, -2.0), tolerance=0):
    rank = peer_pb2.Description(mx_source_id=source_id, summary=peer_pb2.Summary(origin=origin, reason="why"))
    expected = Answers(["a", "b"], [-1.0, -2.0])
    return "; ".join(judge("id", 1, {"w": rank}, expected, Answers(list(tokens), list(logprobs)), tolerance))


@pytest.mark.parametrize(
    ("outcome", "problem"),
    [
        ({}, ""),
        ({"origin": "storage"}, "rank 0 came from storage: why"),
        ({"source_id": "other"}, "0 of the target's 1 rank.*"),
        ({"tokens": ("a", "c")}, ".*different tokens"),
        ({"logprobs": (-1.0, -2.000001)}, "1 logprobs differ.*"),
        ({"logprobs": (-1.0, -2.000001), "tolerance": 1e-3}, ""),
        ({"logprobs": (-1.0, float("nan")), "tolerance": 1}, "1 logprobs differ.*"),
    ],
)
def test_the_verdict(outcome, problem):
    assert re.fullmatch(problem, verdict(**outcome))


def test_replicas_get_their_own_gpus_or_under_half_the_memory():
    visible = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    assert [place(index, 2, 4, visible)[1]["CUDA_VISIBLE_DEVICES"] for index in (0, 1)] == ["4,5", "6,7"]
    assert place(1, 2, 3, {}) == (["--gpu-memory-utilization", "0.4"], {})
