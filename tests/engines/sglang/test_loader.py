"""The loader, under SGLang's real model runner."""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import modelexpress as mx
from modelexpress.engines.process import process
from tests.engines.sglang.ranks import DP_ATTENTION, attention_dp
from tests.engines.vllm.checkpoints import EXPERTS, sealed_and_weightless
from tests.support.processes import RemoteError
from tests.support.workers import leave_nothing_out

pytestmark = pytest.mark.sglang

HUB_MODEL = "distilbert/distilgpt2"


def parameter_bytes(rank):
    return sum(parameter.nbytes for parameter in rank.runner.model.parameters())


def field(replica, name):
    return [re.search(rf'{name}=("[^"]*"|\S+)', log)[1].strip('"') for log in replica.log()]


@pytest.mark.parametrize(
    ("kind", "flags", "size"),
    [("dense", [], 1), ("mla-yarn", [], 1), ("moe", DP_ATTENTION, 2), ("moe", ["--pp-size", 2], 2)],
    ids=["dense", "mla", "attention-dp", "pp"],
)
def test_each_rank_receives_exactly_what_storage_gives_it(kind, flags, size, checkpoint, registry, start, tmp_path):
    full, weightless = sealed_and_weightless(checkpoint(kind), tmp_path)
    expected = start(full, *flags, size=size, peers=False).tensors()
    source, target = (start(model, *flags, size=size) for model in (full, weightless))
    assert field(source, "origin") + field(target, "origin") == ["storage"] * size + ["peer"] * size
    assert source.tensors() == target.tensors() == expected and (size == 1 or expected[0] != expected[1])
    plan = mx.plan("sglang", [str(full), *map(str, flags)])
    held = target.run(parameter_bytes)
    # SGLang's Qwen3-MoE builds its head on every stage, and the plan counts it on the last.
    held[0] -= 256 * 256 * 2 if plan.pp > 1 else 0
    assert [rank.bytes for rank in plan.ranks] == pytest.approx(held, rel=0.0005)
    if flags == DP_ATTENTION:
        assert field(target, "experts") == ["0-3", "4-7"]
        assert field(target, "shard")[1] == "tp 1/2, attn_dp 1/2, moe_ep 1/2"


def flip_bits(rank, suffix):
    """In what is on offer: SGLang has since replaced the rotary table with a longer one."""
    (share,) = process._shares
    weights = share.shard.weights
    name = next(name for name in weights.layout.names if name.endswith(suffix))
    weights.spans.storages[weights.layout.names.index(name)][3] ^= 1


@pytest.mark.parametrize("tensor", ["w2_weight", "cos_sin_cache"])
def test_a_flipped_bit_on_one_rank_sends_both_to_a_correct_storage_load(tensor, checkpoint, registry, start):
    """The rotary table outlives the model that a failed pull has spoilt."""
    source = start(checkpoint("moe"), *DP_ATTENTION, size=2, before=leave_nothing_out)
    expected = source.tensors()
    source.ranks[1].run(flip_bits, tensor)
    target = start(checkpoint("moe"), *DP_ATTENTION, size=2)
    assert field(target, "origin") == ["storage"] * 2 and target.tensors() == expected
    assert all("failed its digest check" in log for log in target.log())


def experts_in_slots(rank, checkpoint):
    """Which of the checkpoint's experts the first layer's slots hold, by their values."""
    stored = load_file(checkpoint / "model.safetensors")
    layer = next(module for module in rank.runner.model.modules() if hasattr(module, "w2_weight"))
    prefix = f"model.layers.{layer.layer_id}.mlp.experts"
    return [
        next(n for n in range(EXPERTS) if torch.isin(slot, stored[f"{prefix}.{n}.down_proj.weight"]).all())
        for slot in layer.w2_weight
    ]


def force_one_identity():
    from modelexpress.engines.sglang import adapter

    adapter.source_identity = lambda *args: mx.SourceIdentity(model_name="m", revision=args[2].revision())


def test_other_experts_of_the_same_shape_have_another_id_and_end_in_their_own_slots_even_with_one(
    checkpoint, registry, start
):
    model, ep = checkpoint("moe"), ["--tp-size", 2, "--ep-size", 2]
    reordered = ["--init-expert-location", json.dumps({"physical_to_logical_map": [[0, 2, 4, 6, 1, 3, 5, 7]] * 2})]
    for before in (None, force_one_identity):
        source = start(model, *ep, size=2, before=before)
        target = start(model, *ep, *reordered, size=2, before=before)
        assert (field(target, "id") == field(source, "id")) == bool(before)
        assert before or field(target, "origin") == ["peer"] * 2
        assert field(target, "experts") == ["0,2,4,6", "1,3,5,7"]
        assert target.run(experts_in_slots, model) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def coordinates(rank):
    from sglang.srt.runtime_context import get_parallel

    axes = ("tp", "pp", "attn_tp", "attn_cp", "attn_dp", "moe_tp", "moe_ep", "moe_dp")
    return {axis: getattr(get_parallel(), f"{axis}_rank") for axis in axes}


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        (["--tp-size", 2], 2),
        (["--tp-size", 2, "--pp-size", 2, "--ep-size", 2], 4),
        (["--tp-size", 4, "--ep-size", 2, *attention_dp(2)], 4),
        (["--tp-size", 4, "--ep-size", 4, *attention_dp(4)], 4),
        (DP_ATTENTION, 2),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
def test_plan_agrees_with_real_ranks(flags, size, checkpoint, registry, start):
    model = checkpoint("moe")
    planned, replica = (
        mx.plan("sglang", list(map(str, ["--model-path", model, *flags]))),
        start(model, *flags, size=size),
    )
    for rank, at, experts in zip(
        planned.ranks, replica.run(coordinates), replica.run(experts_in_slots, model), strict=True
    ):
        assert {axis: rank.coordinates[axis] for axis in at} == at and list(rank.experts) == experts
    assert [str(rank.worker_rank) for rank in planned.ranks] == field(replica, "rank")


@pytest.mark.parametrize(
    ("flags", "env", "reason"),
    [
        (
            ["--modelexpress-config", '{"transport": "transfer_engine"}'],
            {},
            '"transfer_engine" transport .* not supported',
        ),
        ([], {"MX_TRANSPORT": "rdma"}, "MX_TRANSPORT='rdma' is invalid"),
        ([], {"MX_SERVER_ADDRESS": ""}, "MX_SERVER_ADDRESS is not set"),
    ],
)
def test_with_peers_off_it_reads_storage_and_says_why(flags, env, reason, checkpoint, registry, start):
    replica = start(checkpoint("dense"), *flags, env=env)
    assert field(replica, "origin") == ["storage"] and re.search(reason, replica.log()[0])


def test_with_peers_required_it_fails_instead(checkpoint, start):
    with pytest.raises(RemoteError, match="MX_REQUIRE_PEERS forbids reading storage, and MX_SERVER_ADDRESS is not set"):
        start(checkpoint("dense"), env={"MX_REQUIRE_PEERS": "1"})


def test_a_hub_target_downloads_no_weight_file(registry, start, tmp_path):
    source = start(HUB_MODEL)
    target = start(HUB_MODEL, env={"HF_HUB_CACHE": str(tmp_path)}, before=use_own_hub_cache)
    assert field(target, "origin") == ["peer"] and target.tensors() == source.tensors()
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))


def use_own_hub_cache():
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"]


def test_a_draft_loads_from_a_peer_beside_its_model(checkpoint, registry, start):
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", checkpoint("tied")]
    replicas = [start(checkpoint("dense"), *flags) for _ in range(2)]
    drafts = [replica.load_draft() for replica in replicas]
    assert re.findall(r"origin=(\w+)", replicas[1].log()[0]) == ["peer", "peer"] and drafts[0] == drafts[1]
    assert len(set(re.findall(r" id=(\w+)", replicas[1].log()[0]))) == 2


def test_mx_model_uri_is_what_is_read_and_what_the_id_describes(checkpoint, registry, start):
    """Through the Run:ai streamer, which also reads folders."""
    other = checkpoint("dense", 2)
    plain = start(checkpoint("dense"))
    source, target = (start(checkpoint("dense"), env={"MX_MODEL_URI": str(other)}) for _ in range(2))
    assert field(source, "origin") + field(target, "origin") == ["storage", "peer"]
    assert source.tensors() == target.tensors() == start(other, peers=False).tensors() != plain.tensors()


def flip_a_bit_of_the_draft(rank):
    next(rank.runner.model.parameters()).data.view(-1)[0] += 1


def test_a_draft_that_each_attention_group_holds_alone_still_takes_one_path(checkpoint, registry, start):
    """SGLang's storage loaders may hold collectives over the whole world."""
    flags = [*DP_ATTENTION, "--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", checkpoint("tied")]
    source, target = (start(checkpoint("moe"), *flags, size=2) for _ in range(2))
    expected = source.load_draft()
    source.ranks[1].run(flip_a_bit_of_the_draft)
    assert target.load_draft() == expected
    assert [re.findall(r"origin=(\w+)", log) for log in target.log()] == [["peer", "storage"]] * 2


def test_a_checkpoint_in_mistrals_own_format_is_read_as_one(checkpoint, registry, start, tmp_path):
    """SGLang decides by the folder's name, whatever other files it holds."""
    folder = shutil.copytree(checkpoint("dense"), tmp_path / "leanstral")
    shutil.copy(checkpoint("dense", 2) / "model.safetensors", folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")
    flags = ["--model-config-parser", "hf"]
    assert start(folder, *flags).tensors() == start(checkpoint("dense", 2), peers=False).tensors()
