"""What GPU back ends do as they post-process weights must work under the trace, and must not cause a refusal."""

from typing import ClassVar

import pytest
import torch
from torch import nn
from torch._dynamo import config as dynamo

from modelexpress.errors import WeightsError
from tests.model.test_build import Model, as_source, as_target


@pytest.mark.parametrize("fullgraph", [False, True])
@dynamo.patch(disable=False)
@pytest.mark.slow
def test_a_compiled_function_is_followed_and_is_compiled_afterwards(fullgraph):
    graphs = []

    @torch.compile(fullgraph=fullgraph, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def requantise(weight):
        return weight * 2

    build, weights = as_target(Model(), {}, lambda model: setattr(model, "workspace", requantise(model.weight)))
    with pytest.raises(WeightsError, match=r"^workspace "):
        build.require_filled_by(weights)
    requantise(torch.ones(4))
    assert len(graphs) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("method", ["to", "type_as", "view_as", "expand_as"])
def test_a_table_that_takes_a_placeholders_type_or_shape_passes(mode, method):
    def process(model):
        with mode():
            model.workspace = getattr(torch.ones(4, dtype=torch.half), method)(model.weight)

    build, weights = as_target(Model(), {}, process)
    build.require_filled_by(weights)
    assert "workspace" not in weights.layout.names


def test_scales_in_padded_columns_pass():
    def process(model):
        model.scales = torch.empty_strided((2, 2), (1, 4)).copy_(model.weight.view(2, 2))
        model.rows = nn.functional.pad(model.weight.view(2, 2), (0, 3))[:, :2]

    build, weights = as_target(Model(), as_source(Model(), process)[1], process)
    build.require_filled_by(weights)
    assert {"scales", "rows"} <= set(weights.layout.names)


def test_a_tensor_that_has_no_storage_does_not_hide_the_reason_for_a_refusal():
    kept = []
    torch.vmap(lambda row: kept.append(row) or row)(torch.ones(2, 2))
    build, weights = as_target(Model(), {}, lambda model: setattr(model, "workspace", model.weight + 1))
    with pytest.raises(WeightsError, match=r"^workspace "):
        build.require_filled_by(weights)


def test_a_discarded_model_leaves_no_addresses_noted_as_processed():
    class Rotating(Model):
        scaled: ClassVar = {7}

    build, _ = as_target(Rotating(), {}, lambda model: model.scaled.add(model.weight.data_ptr()))
    build.undo()
    assert Rotating.scaled == {7}
