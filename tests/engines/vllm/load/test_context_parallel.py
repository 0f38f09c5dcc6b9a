"""Ranks with context parallelism load in vLLM's real process groups. No CPU attention back end can then run them."""

import re

import pytest

from tests.engines.vllm.checkpoints import sealed_and_weightless
from tests.engines.vllm.loading import Loading
from tests.zoo.state import describe

pytestmark = [pytest.mark.vllm, pytest.mark.generates]


def tensors(rank):
    """The digest of each tensor that the model can reach, and of what each packed matrix does."""
    return {path: text for path, text in describe(rank.model).items() if re.search(r"\b[0-9a-f]{12}$", text)}


def loads(replica):
    return [re.search(r"origin=(\w+).* experts=(\S+)", line).groups() for (line,) in replica.load_lines()]


def test_prefill_context_ranks_each_get_their_own_experts(checkpoint, registry, start, tmp_path):
    full, bare = sealed_and_weightless(checkpoint("mla"), tmp_path)
    options = {"kind": Loading, "flags": ["-ep"], "prefill_context_parallel_size": 2}
    source, target = (start(model, **options) for model in (full, bare))
    assert loads(target) == [("peer", "0-3"), ("peer", "4-7")]
    first, second = target.run(tensors)
    assert [first, second] == source.run(tensors) and first != second


def test_decode_context_ranks_load_as_vllm_loads_them_from_a_source_without_it(checkpoint, registry, start):
    options = {"kind": Loading, "flags": ["-ep"], "tensor_parallel_size": 2}
    plain = start(checkpoint("mla"), load_format="auto", decode_context_parallel_size=2, wait=False, **options)
    start(checkpoint("mla"), **options)
    target = start(checkpoint("mla"), decode_context_parallel_size=2, **options)
    assert loads(target) == [("peer", "0-3"), ("peer", "4-7")], target.log()
    assert target.run(tensors) == plain.run(tensors) != [{}, {}]
