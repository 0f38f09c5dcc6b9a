"""The test of record: a replica loaded from peers gives the logprobs of one that vLLM loaded by itself."""

import gc
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from modelexpress.text import size_text
from tests.engines.vllm.checkpoints import EXPERTS, sealed_and_weightless
from tests.engines.vllm.loading import listed
from tests.support.processes import RemoteError
from tests.support.workers import leave_nothing_out

pytestmark = [pytest.mark.vllm, pytest.mark.generates]

TP2_EP = {"tensor_parallel_size": 2, "enable_expert_parallel": True}


def origins(replica):
    return [[re.search(r"origin=(\w+)", line)[1] for line in lines] for lines in replica.load_lines()]


def start_with_reference(start, model, **options):
    """A source, and the answers of vLLM's own loader."""
    plain = start(model, wait=False, load_format="auto", **options)
    source = start(model, **options)
    expected = plain.answers()
    plain.kill()
    return source, expected


def expert_in_checkpoint(tensors, layer, expert):
    parts = [
        t.flatten() for name, t in tensors.items() if name.startswith(f"model.layers.{layer}.mlp.experts.{expert}.")
    ]
    return torch.cat(parts).float().sort().values.numpy()


@pytest.mark.parametrize("kind", ["dense", "tied", "falsely-tied", "stored-twice", "int8", "mla"])
def test_one_rank(kind, checkpoint, registry, start):
    source, expected = start_with_reference(start, checkpoint(kind))
    # Serving limits size some buffers, and must not get in the way.
    target = start(checkpoint(kind), load_format="mx", max_model_len=200, max_num_seqs=3)
    assert (origins(source), origins(target)) == ([["storage"]], [["peer"]]), target.log()
    assert source.answers() == target.answers() == expected
    assert all(len(lines) == 1 for lines in source.log() + target.log())


@pytest.mark.parametrize(
    ("options", "held"),
    [
        (TP2_EP, [([0, 1], range(4)), ([0, 1], range(4, 8))]),
        ({"data_parallel_size": 2, "enable_expert_parallel": True}, [([0, 1], range(4)), ([0, 1], range(4, 8))]),
        ({"pipeline_parallel_size": 2}, [([0], range(EXPERTS)), ([1], range(EXPERTS))]),
    ],
    ids=["tp2 ep", "dp2 ep", "pp2"],
)
def test_each_rank_gets_its_own_experts_with_no_weight_file(options, held, checkpoint, registry, start, tmp_path):
    full, bare = sealed_and_weightless(checkpoint("moe"), tmp_path)
    _, expected = start_with_reference(start, full, **options)
    target = start(bare, **options)
    assert origins(target) == [["peer"]] * 2 and all("transport=nixl" in lines[0] for lines in target.load_lines())
    assert target.answers() == expected

    tensors = load_file(full / "model.safetensors")
    for found, (line,), (layers, experts) in zip(target.experts(), target.load_lines(), held, strict=True):
        assert set(found) == {(layer, expert) for layer in layers for expert in experts}
        assert all(np.array_equal(values, expert_in_checkpoint(tensors, *key)) for key, values in found.items())
        assert f"experts={experts[0]}-{experts[-1]} " in line


def test_an_ep_source_is_no_source_for_a_target_with_ep_off(checkpoint, registry, start):
    """The original bug: both had one id, and tensors of the same number of bytes."""
    plain = start(checkpoint("moe"), wait=False, load_format="auto", tensor_parallel_size=2)
    start(checkpoint("moe"), **TP2_EP)
    target = start(checkpoint("moe"), tensor_parallel_size=2)
    # Its half of each expert comes from storage, since the kernel has packed the source's, and the rest from peers.
    halves = f'from_storage="{size_text(2 * EXPERTS * 3 * 256 * 128)}"'
    assert all("origin=storage" in line and "sources=" in line and halves in line for (line,) in target.load_lines())
    assert target.answers() == plain.answers()


def force_one_identity():
    import modelexpress as mx
    from modelexpress.engines.vllm.load import adapter

    adapter.source_identity = lambda config, model, storage, prefix: mx.SourceIdentity(
        model_name="forced", revision=storage.revision()
    )


def test_other_experts_of_the_same_shape_are_refused_before_any_byte(checkpoint, registry, start):
    options = {**TP2_EP, "expert_placement_strategy": "round_robin"}
    plain = start(checkpoint("mla"), wait=False, load_format="auto", **options)
    source = start(checkpoint("mla"), before=force_one_identity, **TP2_EP)
    # Were a byte read, the reason would be a failed digest.
    source.run(flip_bits, None)
    target = start(checkpoint("mla"), before=force_one_identity, **options)
    first, second = (line for (line,) in target.load_lines())
    assert "origin=storage" in first and "is 0,2,4,6, slice 0/1 here and 0-3, slice 0/1 there" in first
    assert "origin=storage" in second and "is 1,3,5,7, slice 0/1 here and 4-7, slice 0/1 there" in second
    assert target.answers() == plain.answers()


def flip_bits(rank, suffix):
    """Spoils the tensors whose name ends so, or all of them."""
    model = rank.worker.get_model()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(suffix or "") and tensor.numel() and tensor.is_contiguous():
            tensor.data.view(-1).view(torch.uint8)[tensor.nbytes // 128 | 1 if tensor.nbytes > 1 else 0] ^= 0x40


@pytest.mark.parametrize(("transport", "tensor"), [("nixl", "w2_weight"), ("tcp", "cos_sin_cache")])
def test_one_flipped_bit_on_one_rank_sends_all_ranks_to_storage(transport, tensor, checkpoint, registry, start):
    """The rotary table is cached across builds, so a spoiled one could outlive the failed pull."""
    source = start(checkpoint("moe"), before=leave_nothing_out, **TP2_EP)
    expected = source.answers()
    source.ranks[1].run(flip_bits, tensor)
    target = start(checkpoint("moe"), env={"MX_TRANSPORT": transport}, **TP2_EP)
    first, second = (line for (line,) in target.load_lines())
    assert "origin=storage" in first and "another rank of this replica" in first
    assert "origin=storage" in second and "failed its digest check" in second
    assert target.answers() == expected


def test_a_rank_with_peers_turned_off_takes_its_replica_along(checkpoint, registry, start):
    source = start(checkpoint("moe"), pipeline_parallel_size=2)
    target = start(checkpoint("moe"), env_by_rank={1: {"MX_TRANSPORT": "pigeon"}}, pipeline_parallel_size=2)
    assert all("origin=storage" in line and "MX_TRANSPORT='pigeon'" in line for (line,) in target.load_lines())
    assert target.answers() == source.answers()


def reload(rank, path=None):
    rank.worker.reload_weights(weights_path=path)


def test_after_a_reload_the_old_id_serves_only_the_old_weights(checkpoint, registry, start):
    source = start(checkpoint("dense"))
    expected = source.answers()
    source.run(reload, str(checkpoint("dense", 2)))
    assert source.answers() != expected and "changed during a reload" in source.log()[0][-1]
    target = start(checkpoint("dense"))
    assert origins(target) == [["storage"]] and target.answers() == expected


def test_a_weightless_target_with_no_source_says_what_is_missing(checkpoint, registry, start, tmp_path):
    _, bare = sealed_and_weightless(checkpoint("tied"), tmp_path)
    with pytest.raises(RemoteError, match=r"has no weight files.*no source has this id.*headers"):
        start(bare)


def test_three_cold_replicas_read_storage_once(checkpoint, registry, start):
    replicas = [start(checkpoint("moe"), wait=False, **TP2_EP) for _ in range(3)]
    paths = sorted(origins(replica) for replica in replicas)
    assert paths == [[["peer"]] * 2] * 2 + [[["storage"]] * 2]
    assert replicas[0].answers() == replicas[1].answers() == replicas[2].answers()


def has_own_embeddings(rank):
    return rank.worker.model_runner.drafter.model.has_own_embed_tokens


def test_an_eagle_draft_and_the_flags_that_its_loading_sets(checkpoint, registry, start):
    draft = {"method": "eagle", "model": str(checkpoint("eagle")), "num_speculative_tokens": 2}
    source, target = (start(checkpoint("dense"), speculative_config=draft) for _ in range(2))
    assert origins(target) == [["peer", "peer"]], target.log()
    assert target.run(has_own_embeddings) == [True] and target.answers() == source.answers()


def shut_down_and_count_models(rank):
    kind = type(rank.worker.get_model())
    rank.llm.llm_engine.engine_core.shutdown()
    del rank.llm, rank.worker
    gc.unfreeze()
    gc.collect()
    return sum(type(item) is kind for item in gc.get_objects())


def test_shutdown_withdraws_and_frees_the_model(checkpoint, registry, start):
    assert start(checkpoint("dense")).run(shut_down_and_count_models) == [0]
    assert not listed()
