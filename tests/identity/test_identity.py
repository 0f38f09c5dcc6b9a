import copy
import dataclasses
import pickle

import pytest

import modelexpress as mx
from modelexpress import p2p_pb2
from modelexpress.errors import IdentityError
from modelexpress.identity.source import exact
from modelexpress.identity.topology import Position, Topology
from modelexpress.identity.values import setting_text
from modelexpress.registry.convert import from_wire, to_wire

DEEPSEEK = mx.SourceIdentity(
    mx_version="0.5.0",
    model_name="deepseek-ai/DeepSeek-V3",
    backend_framework=1,
    tensor_parallel_size=8,
    expert_parallel_size=0,
    dtype="bfloat16",
)


@pytest.mark.parametrize(
    ("change", "source_id"),
    [
        ({}, "5a5f555570065064"),
        ({"revision": "abc123def4567890"}, "d0c184b2a9a34c82"),
        ({"extra_parameters": {"Foo": "a", "foo": "b"}}, "bf71fb9340cd940a"),
        ({"extra_parameters": {"foo": "b", "Foo": "a"}}, "bf71fb9340cd940a"),
        ({"model_name": "DEEPSEEK-AI/deepseek-v3"}, "5a5f555570065064"),
    ],
)
def test_ids_that_existing_deployments_compute(change, source_id):
    assert dataclasses.replace(DEEPSEEK, **change).mx_source_id == source_id


def test_our_defaults_and_non_ascii_text_are_pinned():
    # Computed with sha256sum over the canonical JSON, not with this package.
    assert mx.SourceIdentity(model_name="Modèle", revision="r1", dtype="bfloat16").mx_source_id == "9eec29575e2eb326"


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(mx.SourceIdentity)])
def test_every_field_changes_the_id_and_survives_the_wire(field):
    value = getattr(DEEPSEEK, field)
    changed = {"k": "v"} if field == "extra_parameters" else value + ("x" if isinstance(value, str) else 1)
    identity = dataclasses.replace(DEEPSEEK, **{field: changed})
    assert identity.mx_source_id != DEEPSEEK.mx_source_id
    assert from_wire(to_wire(identity)) == identity


def test_the_fields_are_the_wires():
    ours = [field.name for field in dataclasses.fields(mx.SourceIdentity)]
    assert ours == [field.name for field in p2p_pb2.SourceIdentity.DESCRIPTOR.fields]


def test_an_identity_is_frozen_but_can_be_copied():
    extras = {"a": "1"}
    identity = mx.SourceIdentity(model_name="m", extra_parameters=extras)
    extras["a"] = "2"
    with pytest.raises(TypeError, match="frozen"):
        identity.extra_parameters["a"] = "3"
    with pytest.raises(dataclasses.FrozenInstanceError):
        identity.revision = "other"
    assert identity.extra_parameters == {"a": "1"}
    assert {identity, copy.deepcopy(identity), pickle.loads(pickle.dumps(identity))} == {identity}


@pytest.mark.parametrize(
    "bad",
    [
        {"model_name": ""},
        {"revision": None},
        {"tensor_parallel_size": -1},
        {"tensor_parallel_size": "2"},
        {"expert_parallel_size": True},
        {"extra_parameters": {"dp": 2}},
    ],
)
def test_a_bad_field_is_named(bad):
    with pytest.raises(IdentityError, match=next(iter(bad))):
        dataclasses.replace(DEEPSEEK, **bad)


def test_values_that_differ_in_case_or_far_from_their_start_stay_distinct():
    texts = ["ckpt-a", "ckpt-A", "CKPT-a", "x" * 100 + "a", "x" * 100 + "b"]
    assert len({exact(text).lower() for text in texts}) == len(texts)
    assert exact("round_robin") == "round_robin"


def test_a_setting_with_no_stable_text_is_refused():
    assert setting_text("s", {"b": {2, 1}, "a": None}) == '{"a":null,"b":[1,2]}'
    with pytest.raises(IdentityError, match="additional_config holds a object"):
        setting_text("additional_config", {"callback": object()})


def topology(**sizes):
    return Topology(**{"tp": 1, "pp": 1, "dp": 1, "pcp": 1, "moe": True, "expert_parallel": True, **sizes})


def test_expert_parallel_size():
    assert topology(tp=2, dp=3, pcp=5, pp=7).ep == 30
    assert topology(tp=2, dp=3, pcp=5, expert_parallel=False).ep == 1


def test_dense_copies_share_a_rank_and_moe_ranks_do_not():
    dense, moe = (topology(tp=2, dp=2, pp=2, moe=moe, expert_parallel=False) for moe in (False, True))
    assert [dense.worker_rank(at) for at in dense.positions()] == [0, 1, 2, 3] * 2
    assert [moe.worker_rank(at) for at in moe.positions()] == list(range(8))


@pytest.mark.parametrize("axis", Position._fields)
@pytest.mark.parametrize("size", [0, -2, 1.5])
def test_sizes_must_be_positive(axis, size):
    with pytest.raises(IdentityError, match=f"the {axis} size"):
        topology(**{axis: size})


def test_a_rank_outside_its_group_is_refused():
    with pytest.raises(IdentityError, match="outside"):
        topology(tp=2).worker_rank(Position(tp=2))
