"""What `sources` and `diff` say about families."""

import dataclasses
import json

import pytest

import modelexpress as mx
from modelexpress.identity.family import family_of
from modelexpress.registry import labels
from tests.cli.test_visibility import command, publish


def layout(tp=1, pp=1, dp=1, ep=True, moe=True, **extras):
    sizes = {"data_parallel_size": str(dp), "prefill_context_parallel_size": "1"} if moe else {}
    return mx.SourceIdentity(
        model_name="m",
        revision="r",
        backend_framework=1,
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        expert_parallel_size=tp * dp if ep and moe else 1,
        extra_parameters=sizes | extras,
    )


def offer(identity, rank, held, replica="a", moves=False):
    notes = {labels.FAMILY: family_of(identity).mx_source_id, labels.REPLICA: replica}
    notes |= {labels.EXPERTS: json.dumps({"count": 8, "held": held})} | ({labels.MOVES: "yes"} if moves else {})
    publish(identity, f"{replica}-{rank}", rank, **notes)


def coverage():
    (family,) = json.loads(command("sources", "--json"))["families"]
    return family["covered"], family["missing_experts"]


def test_the_family_id_is_pinned_and_ignores_only_the_layout():
    family = family_of(layout())
    assert family.mx_source_id == "bebcc1a52908206a"
    others = layout(tp=2, dp=4), layout(pp=2, ep=False), layout(dp=2, enable_eplb="true", num_redundant_experts="2")
    assert all(family_of(other) == family for other in others)
    assert family_of(dataclasses.replace(layout(), revision="s")) != family != family_of(layout(cache_dtype="fp8"))


def test_sources_says_whether_the_layouts_of_a_family_hold_every_expert_between_them(registry):
    offer(layout(dp=2), 0, "0-3")
    assert coverage() == (False, [4, 5, 6, 7]) and "no source for expert 4-7" in command("sources")
    offer(layout(dp=4), 2, "4-5")
    offer(layout(dp=2, ep=False), 0, "0-7")  # It has half of each.
    offer(layout(pp=2), 0, "0-7")  # It has half of the layers.
    assert coverage() == (False, [6, 7])
    offer(layout(dp=4), 3, "6-7")
    assert coverage() == (True, [])
    assert "all 8 experts are covered" in command("sources", family_of(layout()).mx_source_id)


def test_the_first_ranks_of_an_elastic_replica_do_not_vouch_for_all_experts(registry):
    for rank, held in enumerate(["0-3", "4-7"]):
        offer(layout(dp=2, enable_eplb="true", enable_elastic_ep="true"), rank, held, moves=True)
    assert coverage()[0] is None


def test_experts_that_move_are_covered_only_by_the_ranks_of_one_replica(registry):
    balanced = layout(dp=2, enable_eplb="true")
    offer(balanced, 0, "0-3", "a", moves=True)
    offer(balanced, 1, "4-7", "b", moves=True)
    assert coverage()[0] is None
    offer(balanced, 1, "4-7", "a", moves=True)
    assert coverage() == (True, [])


@pytest.mark.parametrize("held", ["", "x-", "3-1,", "1e99", "0-99999999999999999999999", None, ["0"]])
def test_a_malformed_label_does_not_stop_sources(held, registry):
    offer(layout(dp=2), 0, held)
    assert "family " in command("sources")


@pytest.mark.parametrize(
    ("other", "sharing", "words"),
    [
        (layout(dp=2), "exact", "no difference"),
        (layout(pp=2, dp=8), "all", "All weights are shared as they are"),
        (layout(tp=2), "experts", "The experts are shared as they are"),
        (layout(dp=2, ep=False), "others", "The experts are resharded"),
        (layout(tp=2, ep=False), "slices", "The weights are resharded"),
        (layout(dp=4, cache_dtype="fp8"), "none", "different families, because of cache_dtype."),
    ],
)
def test_diff_says_how_much_two_layouts_share(other, sharing, words, tmp_path):
    files = [tmp_path / "left", tmp_path / "right"]
    for file, identity in zip(files, [layout(dp=2), other], strict=True):
        file.write_text(json.dumps(identity.to_dict()))
    assert json.loads(command("diff", "--json", *files))["sharing"] == sharing and words in command("diff", *files)
