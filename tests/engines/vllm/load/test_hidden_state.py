"""State that no list foresees, planted in a real vLLM model."""

import pytest
import torch

import tests.engines.vllm.preload  # noqa: F401  # isort: skip
from vllm.model_executor.models.llama import LlamaForCausalLM

from tests.engines.vllm.loading import Loading, listed
from tests.model import planted
from tests.support.processes import RemoteError

# Only the CPU build runs these. From 0.35, vLLM builds Llama from Transformers' code, and not from the class below.
pytestmark = [pytest.mark.vllm, pytest.mark.generates]


class Planting:
    """Gives Llama a further layer, and a step of post-processing."""

    def __init__(self, kind=None):
        self.kind = kind

    def __call__(self):
        construct = LlamaForCausalLM.__init__

        def construct_with_more(model, *, vllm_config, prefix=""):
            construct(model, vllm_config=vllm_config, prefix=prefix)
            model.extra = planted.Hiding()
            self.construct(model.extra, vllm_config)

        LlamaForCausalLM.__init__ = construct_with_more
        LlamaForCausalLM.process_weights_after_loading = lambda model: self.process(model)

    def construct(self, layer, config):
        pass

    def process(self, model):
        planted.KINDS[self.kind][0](model.extra, model.model.norm.weight.data.float()[:4] * 3)


def recall(rank, kind):
    return float(planted.KINDS[kind][1](rank.model.extra))


@pytest.fixture
def load(start, checkpoint, registry, monkeypatch):
    monkeypatch.setenv("MX_TRANSPORT", "tcp")
    return lambda before, **options: start(checkpoint("dense"), kind=Loading, before=before, **options).ranks[0]


# Those that need no engine to show it are all in tests/model/test_build.py.
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[] if kind in ("a closure", "a global cache") else pytest.mark.sweep)
        for kind in planted.KINDS
    ],
)
def test_it_is_transferred_or_else_refused_and_read_from_storage(load, kind):
    source, target = load(Planting(kind)), load(Planting(kind))
    assert target.run(recall, kind) == source.run(recall, kind) == 3
    assert f"origin={'peer' if kind in planted.TRANSFERRED else 'storage'}" in target.load_lines()[0]


class KeptForGood(Planting):
    def process(self, model):
        vars(torch).setdefault("kept_for_good", model.model.norm.weight.data * 3)


def test_a_value_that_would_spoil_the_storage_load_too_stops_the_start(load):
    load(KeptForGood())
    with pytest.raises(RemoteError, match=r"made at test_hidden_state.py:\d+\) holds a value made from placeholders"):
        load(KeptForGood())


class WithScratch(Planting):
    """Named as DeepSeek V3.2's and Kimi K3's are. The second is in memory that torch only borrows, as Kimi's is."""

    def construct(self, layer, config):
        layer.index_group = planted.Slotted()
        layer.index_group.value = torch.empty(config.scheduler_config.max_num_batched_tokens)
        layer.partial = torch.frombuffer(bytearray(64), dtype=torch.uint8)

    def process(self, model):
        pass


def warm_up(rank):
    rank.model.extra.index_group.value.normal_()
    rank.model.extra.partial.add_(1)
    rank.worker.compile_or_warm_up_model()


def test_scratch_space_may_have_any_name_and_size_and_may_change(load):
    load(WithScratch()).run(warm_up)
    assert len(listed()) == 1
    assert "origin=peer" in load(WithScratch(), flags=["--max-num-batched-tokens=777"]).load_lines()[0]
