"""What a source learns from its storage load, and what a target refuses. The models here are plain torch."""

import threading

import pytest
import torch
from torch import nn

import modelexpress as mx
from modelexpress.errors import SourceError, WeightsError
from modelexpress.model.build.record import PlaceholderBuild, StorageBuild
from modelexpress.model.build.repeat import RepeatedRandoms
from modelexpress.model.contents import Scope
from modelexpress.model.discover import discover
from tests.model import planted
from tests.support.workers import IDENTITY

SCOPE = Scope(names="load_weights")  # As in the engines.
CHECKPOINT = {"weight": torch.arange(1.0, 5), "token_map": torch.tensor([2, 0]), "large": torch.ones(1 << 19)}


class Model(planted.Hiding):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4), requires_grad=False)
        self.rotary, self.other = torch.arange(4.0), torch.zeros(4)

    def load_weights(self, weights):
        self.weight.copy_(dict(weights)["weight"])


def as_source(model, process=lambda model: None):
    build = StorageBuild(model, SCOPE)
    with build.reading():
        model.load_weights(CHECKPOINT.items())
    process(model)
    return build.discover({}), build.hints()


def as_target(model, hints, process=lambda model: None):
    build = PlaceholderBuild(model, SCOPE, hints)
    with build.trace:
        build.load_outline(torch.device("cpu")) or model.weight.uniform_()
        process(model)
    return build, build.discover({})


class Rank:
    def __init__(self, kind):
        planted.forget_all()
        self._hide, self._recall = planted.KINDS[kind]

    def _process(self, model):
        self._hide(model, model.weight * 3)

    def read_storage(self):
        self.model = Model()
        weights, hints = as_source(self.model, self._process)
        return hints, weights.layout.digest, weights.take_manifest(), weights.tensors

    def pull(self, hints, layout_digest, manifest, tensors):
        """Returns why it refused, if it did, and the hidden value."""
        self.model = Model()
        build, weights = as_target(self.model, hints, self._process)
        try:
            build.require_filled_by(weights)
            if weights.layout.digest != layout_digest:
                raise SourceError("its layout differs")
        except (WeightsError, SourceError) as error:
            refusal, leftovers = str(error), build.undo()
        else:
            torch._foreach_copy_(weights.tensors, tensors)
            for write in weights.scalar_writes(manifest):
                write()
            return "", float(self._recall(self.model))
        del build, weights
        self.read_storage()
        leftovers.require_gone()
        return refusal, float(self._recall(self.model))


@pytest.mark.slow
@pytest.mark.parametrize("kind", planted.KINDS)
def test_hidden_state_is_transferred_or_refused_and_then_right(kind):
    offered = Rank(kind).read_storage()
    refusal, value = Rank(kind).pull(*offered)
    assert value == 3 and bool(refusal) == (kind in planted.REFUSED)


def test_a_refusal_names_the_tensor_and_the_line_that_made_it():
    build, weights = as_target(model := Model(), {}, lambda model: setattr(model, "workspace", model.weight + 1))
    with pytest.raises(WeightsError, match=r"^workspace \(made at test_build.py:\d+\) would keep a value"):
        build.require_filled_by(weights)
    del model.workspace
    build.require_filled_by(weights)


def test_what_takes_only_a_placeholders_shape_and_the_padding_of_a_sent_tensor_pass():
    def process(model):
        model.workspace, model.scratch = torch.empty_like(model.weight), model.weight.new_zeros(9)
        model.padded = nn.functional.pad(model.weight, (0, 4))[:4]

    build, weights = as_target(Model(), {}, process)
    build.require_filled_by(weights)
    assert "padded" in weights.layout.names


def test_zeroed_scratch_passes_beside_a_number_that_is_sent():
    def process(model):
        model.scale, model.workspace = model.weight.max().item(), torch.zeros(4)

    build, weights = as_target(Model(), {}, process)
    build.require_filled_by(weights)
    assert "workspace" not in weights.layout.names and weights.scalars


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


@pytest.mark.parametrize(
    ("process", "sent"),
    [
        (lambda model: None, []),
        (lambda model: model.weight.add_(model.rotary), []),
        (lambda model: model.other.data.copy_(model.weight), ["other"]),
        (lambda model: model.other.data.zero_(), ["other"]),
        (lambda model: in_a_thread(model.other.data.zero_), ["other"]),
        (lambda model: setattr(model, "other", torch.zeros(4)), ["other"]),
        (lambda model: setattr(model, "other", model.rotary), ["other", "rotary"]),
    ],
    ids=["untouched", "read", "written", "written with the same bytes", "from a thread", "replaced", "renamed"],
)
def test_only_what_loading_touches_is_sent(process, sent):
    address = (model := Model()).rotary.data_ptr()
    assert list(as_source(model, process)[0].layout.names) == [*sent, "weight"]
    assert model.rotary.data_ptr() == address


@pytest.mark.parametrize(
    "process",
    [lambda model: model.other.copy_(model.weight), lambda model: model.weight[0] < 1 and model.other.fill_(1)],
    ids=["as values", "through a branch"],
)
def test_a_target_refuses_if_its_placeholders_reach_what_the_source_left_out(process):
    _, hints = as_source(Model())
    build, weights = as_target(Model(), hints, process)
    with pytest.raises(WeightsError, match=r"^other "):
        build.require_filled_by(weights)


class Reshaping(Model):
    def load_weights(self, weights):
        super().load_weights(weights := dict(weights))
        self.token_map, self.head = nn.Parameter(weights["token_map"], False), weights["large"][weights["token_map"]]
        del self.other


def test_a_model_that_creates_and_drops_tensors_as_it_loads_is_built_alike():
    theirs, hints = as_source(Reshaping())
    assert as_target(Reshaping(), hints)[1].layout.digest == theirs.layout.digest
    assert as_target(Reshaping(), {"left_out": hints["left_out"]})[1].layout.digest != theirs.layout.digest
    assert "outline" not in as_source(Model())[1]


def test_the_settings_of_torchs_layers_must_match_and_are_not_scalars():
    ours, theirs = (discover(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2, eps))) for eps in (1e-5, 1e-6))
    assert not ours.scalars and "eps=1e-06" in ours.layout.first_difference(theirs.layout)


@pytest.mark.sweep
def test_a_model_of_90000_layers_shares(registry, new_peer):
    source, target = (nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(90_000)) for _ in range(2))
    new_peer(transport="tcp").share(IDENTITY, 0, source)
    report = new_peer(transport="tcp").load(IDENTITY, 0, target)
    assert isinstance(report, mx.LoadReport) and torch.equal(*(torch.cat([*m.parameters()]) for m in (source, target)))


@pytest.mark.parametrize("shape", [(7,), (3, 65_537), (8, 128, 257)])
def test_repeated_placeholders_fill_a_tensor_alike_for_one_seed_and_its_experts_differ(shape):
    with RepeatedRandoms():
        first, second = (
            torch.full(shape, torch.nan).uniform_(1, 2, generator=torch.Generator().manual_seed(1)) for _ in range(2)
        )
    assert torch.equal(first, second) and first.min() >= 1 and first.max() <= 2
    assert shape[-1] == 65_537 or not torch.equal(first[0], first[1])
