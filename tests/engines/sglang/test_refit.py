"""Refits of whole SGLang servers. The reference is a server that SGLang has loaded from the checkpoint."""

import functools

import pytest
import torch
import transformers
from safetensors.torch import load_file

import modelexpress as mx
from tests.engines.sglang.ranks import DP_ATTENTION, PEERS
from tests.engines.vllm.training import publish

pytestmark = [pytest.mark.sglang, pytest.mark.refit]

update = functools.partial(mx.update_sglang, api_key="test")


def always_absorb_mla():
    """The CPU's attention cannot take MLA's other form. This one also uses the matrices that loading derives."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register("torch_native", handlers._dispatch_mla_subtype)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        pytest.param("moe", ["--tp-size", 2], id="tp2"),
        pytest.param("moe", DP_ATTENTION, id="dp-attention"),
        pytest.param("mla-yarn", [], id="mla"),
        pytest.param("tied", [], id="tied", marks=pytest.mark.sweep),
    ],
)
def test_logprobs_equal_a_fresh_servers(kind, flags, checkpoint, trainers, serve):
    options = {"routed_dp_rank": 0} if flags == DP_ATTENTION else {}  # Rank 1 stays idle.
    serve = functools.partial(serve, before=always_absorb_mla, caches_prefixes=True)
    fresh = serve(checkpoint(kind, 2), *flags)
    expected = fresh.answers(**options)
    fresh.kill()
    server, group = serve(checkpoint(kind), *PEERS, *flags), trainers(2)
    first = server.answers(**options)
    for version, (seed, pause) in enumerate([(2, "wait"), (1, "keep"), (2, "abort")]):
        if version < 2:
            publish(group, version, checkpoint(kind, seed))
        else:  # Transformers stacks the experts.
            model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(kind, seed))
            group.publish(version, model.state_dict())
        update(group[0], f"{server.url}/v1", pause=pause)
        assert (server.version, server.answers(**options)) == (str(version), expected if seed == 2 else first)
    assert first != expected
    with pytest.raises(mx.RefitError, match="Pass its key"):
        mx.update_sglang(group[0], server.url)


@pytest.mark.sweep
def test_a_server_without_our_loader_says_how_to_start_it(checkpoint, trainers, serve):
    publish(group := trainers(1), 1, checkpoint("dense"))
    with pytest.raises(mx.RefitError, match=r"takes no refits\. Start it with"):
        update(group[0], serve(checkpoint("dense")).url)


def refit(rank, version, with_draft=False):
    """A scheduler's updater, around real runners. SGLang cannot speculate on a CPU."""
    from types import SimpleNamespace

    from modelexpress.engines.sglang.refit.rank import _Rank

    main = rank.runner
    if with_draft:
        rank.load_draft()
    updater = SimpleNamespace(
        tp_worker=SimpleNamespace(model_runner=main),
        draft_worker=with_draft and SimpleNamespace(weight_update_runners=lambda: [("draft", rank.runner)]),
        scheduler=SimpleNamespace(
            _process_hicache_events=lambda: None, grammar_manager=SimpleNamespace(has_waiting_grammars=lambda: False)
        ),
        flush_cache=lambda empty_cache: True,
        record_weight_version_after_update=lambda version: None,
    )
    ours = _Rank(updater, mx.Settings)
    return ours.answer(f'{{"run": "run", "version_id": "{version}"}}')["failure"] or ours.update(version)


def test_a_version_that_sglang_would_take_only_in_part_is_refused(checkpoint, trainers, start):
    replica, (trainer,) = start(checkpoint("tied"), peers=False), trainers(1)
    before, weights = replica.tensors(), load_file(checkpoint("tied", 2) / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]

    trainer.publish(1, weights | {"lm_head.weight": embedding + 1})
    assert "lm_head.weight and model.embed_tokens.weight differ" in replica.run(refit, "1")[0]
    trainer.publish(2, {f"actor.{name}": tensor for name, tensor in weights.items()})
    assert "Every name begins with 'actor.'" in replica.run(refit, "2")[0]
    weights_with_only_the_head = {name.replace("model.embed_tokens", "lm_head"): t for name, t in weights.items()}
    trainer.publish("head", weights_with_only_the_head)
    assert "does not fill model.embed_tokens.weight" in replica.run(refit, "head")[0]
    assert replica.tensors() == before

    trainer.publish(3, weights | {"lm_head.weight": embedding.clone()})
    assert replica.run(refit, "3") == [""] and replica.tensors() != before
    replica.run(store_buffers_as_gemma_4_does)
    assert "does not fill model.layer_scalar, model.token_ordering" in replica.run(refit, "3")[0]


def store_buffers_as_gemma_4_does(rank):
    kind = type(rank.runner.model.model)
    build = kind.__init__

    def with_buffer(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.register_buffer("layer_scalar", torch.ones(1))
        self.register_buffer("token_ordering", torch.zeros(8, dtype=torch.long))

    kind.__init__ = with_buffer


def wrap_experts_for_lora(rank):
    """SGLang's LoRA kernels need a GPU, so this is the base class of its wrappers."""
    from sglang.srt.lora.layers import BaseLayerWithLoRA

    mlp = rank.runner.model.model.layers[1].mlp
    mlp.experts = BaseLayerWithLoRA(mlp.experts, None)


def test_experts_that_lora_hides_from_the_loader_are_not_left_behind(checkpoint, trainers, start):
    (replica := start(checkpoint("moe"), peers=False)).run(wrap_experts_for_lora)
    publish(trainers(1), 1, checkpoint("moe", 2))
    assert "a LoRA layer hides model.layers.1.mlp.experts.w13_weight" in replica.run(refit, "1")[0]


def test_a_draft_is_refitted_with_its_model(checkpoint, trainers, start):
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path"]
    replica, fresh = (start(checkpoint("dense"), *flags, checkpoint("tied", seed), peers=False) for seed in (1, 2))
    draft = {f"draft.{name}": t for name, t in load_file(checkpoint("tied", 2) / "model.safetensors").items()}
    trainers(1)[0].publish(1, load_file(checkpoint("dense", 2) / "model.safetensors") | draft)
    assert replica.run(refit, "1", True) == [""]
    assert replica.tensors() == fresh.load_draft()
