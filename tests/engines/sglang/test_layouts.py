"""SGLang replicas that load from peers of another layout."""

import re

import pytest
import torch

from tests.engines.sglang.ranks import PEERS, attention_dp
from tests.engines.sglang.test_server import origins
from tests.engines.vllm.checkpoints import EXPERTS, sealed_and_weightless

pytestmark = pytest.mark.sglang

DP_ATTENTION_EP = ["--tp-size", 2, *attention_dp(2), "--ep-size", 2]


def test_one_rank_loads_from_dp_attention_with_ep(checkpoint, registry, start, serve, tmp_path):
    full, weightless = sealed_and_weightless(checkpoint("moe"), tmp_path)
    source, expected = start(full, *DP_ATTENTION_EP, size=2, wait=False), serve(full).answers()
    source.wait()
    target = serve(weightless, *PEERS)
    assert origins(target) == ["peer"] and target.answers() == expected


def test_a_model_that_loads_on_several_threads_shares_its_experts(checkpoint, registry, start):
    """DeepSeek derives tensors as it loads, too."""
    plain = start(checkpoint("mla-yarn"), *DP_ATTENTION_EP, size=2, peers=False, wait=False)
    start(checkpoint("mla-yarn"))
    target = start(checkpoint("mla-yarn"), *DP_ATTENTION_EP, size=2)
    assert [re.findall(r"origin=(\w+)", log) for log in target.log()] == [["peer"]] * 2, target.log()
    assert target.tensors() == plain.tensors()


def count_tokens_on_the_cpu():
    from sglang.srt.eplb import expert_distribution

    expert_distribution.get_device = lambda: "cpu"


def rearrange(rank, placed):
    from sglang.srt.eplb.expert_location import ExpertLocationMetadata
    from sglang.srt.eplb.expert_location_updater import ExpertLocationUpdater

    runner, updater = rank.runner, ExpertLocationUpdater()
    updater._first_execution = False  # It would empty a GPU's cache.
    new = ExpertLocationMetadata.init_by_mapping(runner.model_config, torch.tensor(placed))
    rows = runner.model.routed_experts_weights_of_layer
    updater.update(rows, new, update_layer_ids=[0, 1], nnodes=1, rank=torch.distributed.get_rank())


def test_a_source_shares_the_experts_that_eplb_has_moved(checkpoint, registry, start, tmp_path):
    full, weightless = sealed_and_weightless(checkpoint("moe"), tmp_path)
    plain = start(full, peers=False, wait=False)
    source = start(
        full, *DP_ATTENTION_EP, "--enable-eplb", "--ep-num-redundant-experts", 2, size=2, before=count_tokens_on_the_cpu
    )
    before = source.tensors()
    source.run(rearrange, [[*reversed(range(EXPERTS)), 3, 5], [1, 3, 5, 7, 7, 0, 2, 4, 6, 1]])
    assert source.tensors() != before
    assert start(weightless).tensors() == plain.tensors()
