"""A draft that is given its main model's embeddings. The models here are plain torch."""

import types

import pytest
import torch
from torch import nn

from modelexpress.engines.load.drafts import SharedModel, without_own_copies
from modelexpress.errors import WeightsError
from modelexpress.model.discover import discover
from modelexpress.serve.share import Shard
from tests.support.workers import IDENTITY


def shared():
    model = nn.ModuleDict({"embed": nn.Embedding(8, 4), "fc": nn.Linear(4, 4)})
    weights = discover(model)
    return SharedModel(model, None, types.SimpleNamespace(shard=Shard(IDENTITY, 0, weights, weights.take_manifest())))


@pytest.mark.parametrize("with_lora", [False, True])
def test_it_serves_the_main_models_embeddings_and_its_own_layers(with_lora):
    main, draft = shared(), shared()
    table = main.model.embed
    main.model.embed = draft.model.embed = nn.ModuleDict({"base_layer": table}) if with_lora else table
    weights = without_own_copies(draft, main).weights
    served = dict(zip(weights.layout.names, weights.tensors, strict=True))
    assert served["embed.weight"].data_ptr() == table.weight.data_ptr()
    assert torch.equal(served["fc.weight"], draft.model.fc.weight)


def test_a_change_since_its_load_is_not_taken_into_the_new_digests():
    main, draft = shared(), shared()
    draft.model.embed = main.model.embed
    draft.model.fc.weight.data.mul_(2)
    with pytest.raises(WeightsError, match=r"fc\.weight.* changed"):
        without_own_copies(draft, main)
