"""After a draft has loaded, its engine may give it the main model's embeddings and head, to save memory.

The draft's share would keep its own copies alive, so it serves the main model's in their place. A target pulls those
into its own copies, which its engine then replaces in the same way.
"""

import dataclasses
from typing import NamedTuple, cast

from torch import nn

from modelexpress.errors import WeightsError
from modelexpress.model.weights import Weights
from modelexpress.serve.share import Shard, Share, new_name
from modelexpress.serve.worker import Worker


class SharedModel(NamedTuple):
    model: nn.Module
    worker: Worker
    share: Share

    @property
    def weights(self) -> Weights:
        return cast(Weights, self.share.shard.weights)


def without_own_copies(draft: SharedModel, main: SharedModel) -> Shard | None:
    """Returns None if the draft has been given nothing that could stand in for a tensor of its own."""
    # A CPU kernel may have replaced the parameter that is shared, and LoRA may have wrapped its layer.
    named = [*main.model.named_parameters(), *zip(main.weights.layout.names, main.weights.tensors, strict=True)]
    names_in_main = {id(tensor): name for name, tensor in named}
    given = {
        name.replace(".base_layer.", "."): names_in_main[id(parameter)]
        for name, parameter in draft.model.named_parameters(remove_duplicate=False)
        if id(parameter) in names_in_main
    }
    if not (weights := draft.weights.borrowing(main.weights, given)):
        return None
    shard = draft.share.shard
    # New digests would pass off a change as the state in which the draft was loaded.
    if changed := shard.changed():
        raise WeightsError(f"{changed} changed after it was loaded")
    manifest = dataclasses.replace(weights.take_manifest(), scalars=shard.manifest.scalars)
    parts = shard.parts.with_bytes_of(weights, manifest) if shard.parts else None
    return dataclasses.replace(shard, weights=weights, manifest=manifest, worker_id=new_name(), parts=parts)
