"""A replica loaded from peers of another layout gives the logprobs of one that vLLM loaded in its own layout."""

import re

import pytest

from tests.engines.vllm.checkpoints import sealed_and_weightless

pytestmark = [pytest.mark.vllm, pytest.mark.generates]

TP2 = {"tensor_parallel_size": 2}
TP2_EP = {**TP2, "enable_expert_parallel": True}
DP2_EP = {"data_parallel_size": 2, "enable_expert_parallel": True}
LAYOUTS = {
    "one": {},
    "tp2": TP2,
    "pp2": {"pipeline_parallel_size": 2},
    "tp2 ep": TP2_EP,
    "dp2 ep": DP2_EP,
    "round robin": {**TP2_EP, "expert_placement_strategy": "round_robin"},
}


def field(name, replica):
    return [(re.search(rf' {name}=("[^"]*"|\S+)', line) or [""] * 2)[1].strip('"') for (line,) in replica.load_lines()]


@pytest.mark.parametrize(
    ("kind", "source", "target"),
    [
        ("moe", "dp2 ep", "one"),
        ("moe", "one", "dp2 ep"),
        ("moe", "pp2", "dp2 ep"),
        ("moe", "tp2 ep", "dp2 ep"),
        ("dense", "one", "tp2"),
        ("dense", "tp2", "one"),
        ("mla", "tp2 ep", "round robin"),
    ],
)
def test_a_target_with_no_weight_file(kind, source, target, checkpoint, registry, start, tmp_path):
    full, bare = sealed_and_weightless(checkpoint(kind), tmp_path)
    serving, plain = start(full, wait=False, **LAYOUTS[source]), start(full, load_format="auto", **LAYOUTS[target])
    expected = plain.answers()
    plain.kill()
    serving.wait()
    replica = start(bare, **LAYOUTS[target])
    assert set(field("origin", replica)) == {"peer"} and not any(field("from_storage", replica))
    assert replica.answers() == expected
    assert all(len(lines) == 1 for lines in replica.log()), replica.log()
    if target == "round robin":
        assert field("experts", replica) == ["0,2,4,6", "1,3,5,7"]
