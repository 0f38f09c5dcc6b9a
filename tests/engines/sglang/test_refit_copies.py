"""What SGLang's layers derive from their weights follows a refit."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from modelexpress.engines.refit.graphs import keeping_addresses
from tests.engines.sglang.test_refit import refit
from tests.engines.vllm.training import publish

pytestmark = [pytest.mark.sglang, pytest.mark.refit]


def add_layers_that_keep_copies(rank):
    """Real layers of Gemma 4 and Kimi-VL. They have served a request, and their weights have changed since."""
    from sglang.srt.models.gemma4_causal import Gemma4Router
    from sglang.srt.models.kimi_vl_moonvit import Learnable2DInterpPosEmb

    model = rank.runner.model
    model.router = Gemma4Router(SimpleNamespace(hidden_size=4, rms_norm_eps=1e-6, num_experts=2))
    model.positions = Learnable2DInterpPosEmb(2, 2, 4).eval()
    with torch.inference_mode():
        model.router.fuse_scale()
        positions(model)
    model.router.scale.data.fill_(6)
    model.positions.weight.data.fill_(7)


def positions(model):
    return model.positions(torch.zeros(9, 4), torch.tensor([[3, 3]]))


def what_they_serve_from(rank):
    return rank.runner.model.router.norm.weight.tolist(), positions(rank.runner.model).round().unique().tolist()


def split_a_router_as_muse_spark_does(rank):
    from sglang.srt.models.muse_spark import MuseSpark1xRouter

    (layer := rank.runner.model.router).weight, layer._split2_key = nn.Parameter(torch.ones(2, 4)), None
    MuseSpark1xRouter._build_split2(layer)


def test_copies_of_weights_are_filled_again_or_refused(checkpoint, trainers, start):
    replica, group = start(checkpoint("dense"), peers=False), trainers(1)
    replica.run(add_layers_that_keep_copies)
    assert replica.run(what_they_serve_from)[0][0] == [0.5] * 4
    publish(group, 1, checkpoint("dense", 2))
    assert replica.run(refit, "1") == [""] and replica.run(what_they_serve_from) == [([3] * 4, [7])]

    replica.run(split_a_router_as_muse_spark_does)
    before = replica.tensors()
    publish(group, 2, checkpoint("dense"))
    assert "router serves from a copy of its weights" in replica.run(refit, "2")[0] and replica.tensors() == before


def test_a_derived_tensor_keeps_the_address_that_a_graph_has_captured():
    from modelexpress.engines.sglang.refit.reload import derived_tensors

    layer = nn.Linear(2, 2)
    layer.scale, layer.view, layer.scales = torch.ones(()), layer.weight.detach().t(), torch.ones(()).expand(3)
    layer.register_buffer("table", torch.ones(2))
    captured, weight = [layer.scale, layer.table, layer.scales], layer.weight.clone()
    with keeping_addresses(layer, lambda: derived_tensors(layer)):
        layer.scale, layer.table, layer.view = torch.tensor(3.0), torch.full((2,), 4.0), torch.zeros(2, 2)
        layer.scales = torch.tensor(5.0).expand(3)
    assert [each.tolist() for each in captured] == [3, [4, 4], [5, 5, 5]]
    assert all(map(torch.Tensor.is_set_to, captured, [layer.scale, layer.table, layer.scales]))
    assert torch.equal(layer.weight, weight) and not layer.view.any()
