"""Drafts that vLLM gives the main model's embeddings and head."""

import gc
import weakref

import pytest

from modelexpress.engines.process import process
from tests.engines.vllm.load.test_generation import origins
from tests.engines.vllm.loading import listed
from tests.zoo import cases
from tests.zoo.state import describe

pytestmark = [pytest.mark.vllm, pytest.mark.generates]

OWN_COPIES = []


def note_the_drafts_own_copies():
    watch = process.watch

    def watching(model, worker, share, *args):
        weights = share.shard.weights
        OWN_COPIES[:] = [
            weakref.ref(storage)
            for name, storage in zip(weights.layout.names, weights.spans.storages, strict=True)
            if name.endswith(("embed_tokens.weight", "head.weight"))
        ]
        watch(model, worker, share, *args)

    process.watch = watching


def copies_alive(rank):
    gc.collect()
    return [copy() is not None for copy in OWN_COPIES]


def state_of_the_draft(rank):
    return describe([rank.worker.get_draft_model()])


def test_a_drafts_replaced_tensors_are_freed_and_it_is_still_shared(registry, start, tmp_path):
    cases.make("DeepSeekMTPModel", folder := tmp_path / "model")
    options = {**cases.recipe_for("DeepSeekMTPModel").options, "before": note_the_drafts_own_copies}
    source = start(folder, **options)
    expected = source.run(state_of_the_draft), source.answers()
    for _ in range(2):  # The second target loads from the first.
        target = start(folder, **options)
        assert origins(target) == [["peer", "peer"]], target.log()
        assert source.run(copies_alive) == target.run(copies_alive) == [[False, False]]
        assert len(listed()) == 4
        assert (target.run(state_of_the_draft), target.answers()) == expected
        source.run(shut_down)
        source = target


def shut_down(rank):
    rank.llm.llm_engine.engine_core.shutdown()
