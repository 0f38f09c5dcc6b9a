import dataclasses
import functools
import io
import mmap

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from modelexpress.errors import SourceError, WeightsError
from modelexpress.model.contents import ModelContents, Scope
from modelexpress.model.discover import discover
from modelexpress.model.memory import DeviceMemory
from modelexpress.model.scalars import Baseline
from modelexpress.model.weights import Weights
from modelexpress.pieces.channels import Channels
from modelexpress.pieces.layout import Layout
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.regions import HostMemory


def transfer(source, target):
    """A pull with no transport."""
    manifest = Manifest.from_wire(source.take_manifest().to_wire())
    assert source.layout.digest == target.layout.digest, target.layout.first_difference(source.layout)
    writes = target.scalar_writes(manifest)
    wire, pieces = io.BytesIO(), range(len(source.pieces))
    Channels(source).send(pieces, wire.writelines)
    wire.seek(0)
    list(Channels(target).receive(pieces, lambda buffers: [wire.readinto(buffer) for buffer in buffers]))
    for write in writes:
        write()
    assert target.changed_since(manifest) == ""


def module(**attributes):
    model = nn.Module()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


class Slotted:
    __slots__ = ("__private", "unset")

    def __init__(self, value):
        self.__private = value

    def get(self):
        return self.__private


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


def on_parameter(value):
    parameter = nn.Parameter(torch.zeros(1))
    parameter.extra = value
    return parameter


def hooked(value):
    inner = nn.Identity()
    inner.register_forward_hook(lambda *_: [value])
    return inner


HIDING_PLACES = {
    "attribute": (lambda v: v, lambda h: h),
    "list": (lambda v: [None, [v]], lambda h: h[1][0]),
    "dict": (lambda v: {("k", 1): v}, lambda h: h["k", 1]),
    "slots": (Slotted, Slotted.get),
    "frozen dataclass": (Frozen, lambda h: h.value),
    "bound method": (lambda v: Slotted(v).get, lambda h: h()),
    "closure": (lambda v: lambda: v, lambda h: h()),
    "partial keyword": (lambda v: functools.partial(dict, value=v), lambda h: h()["value"]),
    "attribute of a parameter": (on_parameter, lambda h: h.extra),
    "unregistered module": (lambda v: [module(value=v)], lambda h: h[0].value),
    "forward hook": (hooked, lambda h: h(0)[0]),
}
IMMUTABLE_PLACES = {
    "tuple": (lambda v: (v,), lambda h: h[0]),
    "partial argument": (lambda v: functools.partial(Frozen, v), lambda h: h().value),
    "default argument": (lambda v: lambda x=v: x, lambda h: h()),
}


@pytest.mark.parametrize("place", [*HIDING_PLACES, *IMMUTABLE_PLACES])
def test_a_tensor_is_found_wherever_it_is_kept(place):
    hide, reveal = {**HIDING_PLACES, **IMMUTABLE_PLACES}[place]
    source, target = module(helper=hide(torch.arange(5.0))), module(helper=hide(torch.zeros(5)))
    transfer(discover(source), discover(target))
    assert reveal(target.helper).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize("value", [0.1, -7, True, None])
def test_a_scalar_is_copied_wherever_it_is_kept(place, value):
    hide, reveal = HIDING_PLACES[place]
    target = module(helper=hide(1.0))
    transfer(discover(module(helper=hide(value))), discover(target))
    assert repr(reveal(target.helper)) == repr(value)


@pytest.mark.parametrize("place", IMMUTABLE_PLACES)
def test_a_scalar_that_cannot_be_written_must_match(place):
    hide, _ = IMMUTABLE_PLACES[place]
    ours, theirs = (discover(module(helper=hide(value))).layout for value in (1.0, 0.5))
    assert "is 1.0 here and 0.5 there" in ours.first_difference(theirs)


def test_numpy_arrays_are_state_too():
    target = module(table=np.zeros(3))
    transfer(discover(module(table=np.arange(3.0))), discover(target))
    assert target.table.tolist() == [0, 1, 2]


def test_with_a_baseline_only_what_loading_set_is_copied():
    def load(limit, scale, **flags):
        model = module(limit=limit, k_scale=1.0, v_scale=1.0)
        baseline = Baseline.of(ModelContents(model, Scope()))
        vars(model).update(scale, **flags)
        return model, discover(model, baseline=baseline)

    _, source = load(512, {"k_scale": 0.25}, has_own_head=True)
    target, weights = load(4096, {"v_scale": 0.0003}, placeholder_only=1)
    transfer(source, weights)
    assert (target.limit, target.k_scale, target.v_scale, target.has_own_head) == (4096, 0.25, 1.0, True)
    assert not hasattr(target, "placeholder_only")


def test_a_kernels_own_set_up_must_match_and_is_not_copied():
    def load(tile):
        model = module()
        baseline = Baseline.of(ModelContents(model, Scope()))
        model.kernel = Frozen(tile)
        return discover(model, baseline=baseline).layout

    assert load(64).first_difference(load(128)) == "kernel.value is 64 here and 128 there"


def test_a_flag_that_shadows_its_classs_default_is_copied():
    class Draft(nn.Module):
        has_own_head = False

    source, target = Draft(), Draft()
    source.has_own_head = True
    transfer(discover(source), discover(target))
    assert target.has_own_head and not Draft.has_own_head


def test_what_a_state_dict_holds_is_never_left_out_for_its_name():
    model = module(col_ptr=torch.zeros(1))
    for name in ("row_ptr", "workspace", "kv_cache"):
        model.register_buffer(name, torch.zeros(1))
    assert discover(model).layout.names == ["col_ptr", "kv_cache", "row_ptr", "workspace"]


def test_a_scalar_with_no_place_here_is_refused():
    manifest = discover(module(scales=[0.5, 0.25])).take_manifest()
    with pytest.raises(SourceError, match=r"scales\[1\]"):
        discover(module(scales=[0.5])).scalar_writes(manifest)


def test_the_state_of_a_process_is_left_out():
    def build(tokens):
        weight = nn.Parameter(torch.rand(1 << 20))
        return module(
            weight=weight,
            address=weight.data_ptr(),
            table=torch.tensor([weight.data_ptr(), 0]),
            topk_indices_buffer=torch.zeros(tokens),
            kv_cache=[torch.zeros(tokens)],
            workspace=torch.zeros(tokens),
            device_id=tokens,
        )

    source, target = build(1), build(2).eval()
    transfer(discover(source), discover(target))
    assert torch.equal(source.weight, target.weight)
    assert target.address == target.table[0] == target.weight.data_ptr()
    assert (target.device_id, target.training) == (2, False)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "not a dense tensor"),
        (lambda: torch.eye(2).to_mkldnn(), "not a dense tensor"),
        (lambda: {torch.zeros(1), torch.zeros(1)}, "names several tensors"),
    ],
)
def test_state_that_cannot_be_sent_is_refused_by_name(value, cause):
    with pytest.raises(WeightsError, match=f"odd.* {cause}"):
        discover(module(odd=value()))


def test_memory_outside_the_views_is_left_alone_and_dict_order_is_irrelevant():
    arena = torch.zeros(100)
    transfer(discover({"a": torch.ones(10), "b": torch.ones(10)}), discover({"b": arena[20:30], "a": arena[30:40]}))
    assert arena.nonzero().flatten().tolist() == list(range(20, 40))


BASE = torch.zeros(4, 4)


@pytest.mark.parametrize(
    ("theirs", "difference"),
    [
        ({"a": BASE, "c": BASE.clone()}, "b is float32[4, 4] with stride [4, 1] on cpu (region 0) here and absent"),
        ({"a": BASE, "b": torch.zeros(2, 8)}, "float32[2, 8]"),
        ({"a": BASE, "b": BASE.clone().t()}, "stride [1, 4]"),
        ({"a": BASE, "b": BASE.int()}, "int32"),
        ({"a": BASE, "b": BASE}, "b is at byte 0 of its own memory here and at byte 0 of a's memory there"),
    ],
)
def test_the_first_difference_is_named(theirs, difference):
    ours, theirs = discover({"a": BASE, "b": BASE.clone()}).layout, discover(theirs).layout
    assert ours.digest != theirs.digest
    assert difference in ours.first_difference(Layout.from_wire(theirs.to_wire()))


views = st.tuples(st.integers(0, 2), st.integers(0, 900_000), st.integers(0, 600), st.integers(1, 600), st.booleans())


@pytest.mark.slow
@given(st.lists(views, max_size=8), st.sampled_from([HostMemory, DeviceMemory]))
def test_any_views_of_any_storages_arrive(specs, memory):
    def build(storages):
        tensors = {}
        for index, (storage, offset, rows, columns, transposed) in enumerate(specs):
            view = storages[storage][offset : offset + rows * columns].view(rows, columns)
            tensors[f"t{index}"] = view.t()[::2] if transposed else view
        return tensors

    source = build([torch.arange(n, n + 1_260_000, dtype=torch.int32) for n in range(3)])
    target = build([torch.zeros(1_260_000, dtype=torch.int32) for _ in range(3)][::-1])
    transfer(Weights(source, {}, host=memory), Weights(target, {}, host=memory))
    assert all(torch.equal(source[name], target[name]) for name in source)


def test_many_tensors_of_one_allocation_share_pieces_and_one_registration():
    arena = torch.zeros(4 << 20, dtype=torch.uint8)
    weights = discover({f"t{index}": part[:-8] for index, part in enumerate(arena.split(1024))})
    ((address, size),) = weights.regions[0].allocations()
    assert len(weights.pieces) == 4
    assert address <= arena.data_ptr() and size <= arena.numel() + mmap.PAGESIZE


@pytest.mark.parametrize("memory", [HostMemory, DeviceMemory])
def test_noted_fragments_tell_apart_the_tensors_of_one_piece(memory):
    tensors = {name: torch.zeros(8) for name in "abc"}
    weights = Weights(tensors, {}, host=memory)
    manifest = weights.take_manifest()
    weights.note_fragments()
    tensors["b"][5] = 1
    assert weights.changed_since(manifest) == "b"


def test_a_change_names_the_tensor_and_freed_memory_is_not_read():
    tensors = {"a": torch.zeros(1 << 18), "b": torch.zeros(1 << 24)}
    weights = discover(tensors)
    manifest = weights.take_manifest()
    tensors["a"][5] = 1
    assert weights.changed_since(manifest) == "a"
    tensors["b"].untyped_storage().resize_(0)
    assert weights.changed_since(manifest) == "b"


def test_a_span_is_borrowed_only_if_a_tensor_of_the_same_form_stands_in_for_all_of_it():
    lender = Weights({"table": torch.ones(4, 8), "wide": torch.ones(4, 16)}, {})
    tied, viewed = torch.zeros(4, 8), torch.zeros(4, 8)
    own = {"a": torch.zeros(4, 8), "b": torch.zeros(4, 8), "narrow": torch.zeros(4, 8), "tied": tied, "twin": tied}
    weights = Weights({**own, "viewed": viewed, "row": viewed[1]}, {})
    staying = {"narrow": "wide", "tied": "table", "viewed": "table", "row": "table", "b": "unknown"}
    assert weights.borrowing(lender, staying) is None

    borrowed = weights.borrowing(lender, staying | {"a": "table", "b": "table"})
    filled = {**own, "a": torch.ones(4, 8), "b": torch.ones(4, 8), "viewed": viewed, "row": viewed[1]}
    expected = Weights(filled, {}).take_manifest()
    weights.release()
    assert borrowed.take_manifest() == expected and not borrowed.moved()
