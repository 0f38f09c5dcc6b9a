"""Refits of whole SGLang servers. The reference is a server that SGLang has loaded from the checkpoint."""

import functools
import os

import pytest
from safetensors.torch import load_file

import modelexpress as mx
from tests.engines.sglang.ranks import DP_ATTENTION, PEERS
from tests.engines.vllm.training import publish

pytestmark = [pytest.mark.sglang, pytest.mark.refit]

update = functools.partial(mx.update_sglang, api_key="test")


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        pytest.param("moe", ["--tp-size", 2], id="tp2"),
        pytest.param("moe", DP_ATTENTION, id="dp-attention"),
        pytest.param("mla-yarn", [], id="mla", marks=pytest.mark.sweep),
        pytest.param("tied", [], id="tied", marks=pytest.mark.sweep),
    ],
)
def test_logprobs_equal_a_fresh_servers(kind, flags, checkpoint, trainers, serve):
    options = {"routed_dp_rank": 0} if flags == DP_ATTENTION else {}  # Rank 1 stays idle.
    fresh = serve(checkpoint(kind, 2), *flags)
    expected = fresh.answers(**options)
    fresh.kill()
    server, group = serve(checkpoint(kind), *PEERS, *flags), trainers(2)
    first = server.answers(**options)
    for version, (seed, pause) in enumerate([(2, "wait"), (1, "keep"), (2, "abort")]):
        publish(group, version, checkpoint(kind, seed))
        update(group[0], f"{server.url}/v1", pause=pause)
        assert (server.version, server.answers(**options)) == (str(version), expected if seed == 2 else first)
    assert first != expected
    with pytest.raises(mx.RefitError, match="Pass its key"):
        mx.update_sglang(group[0], server.url)


def fail_while(path):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    def postprocess(model, device, original=DefaultModelLoader.postprocess_weights):
        if os.path.exists(path):
            raise MemoryError("out of memory")
        original(model, device)

    DefaultModelLoader.postprocess_weights = staticmethod(postprocess)


def test_failures_leave_one_whole_version_or_a_server_that_says_so(checkpoint, trainers, serve, tmp_path):
    server = serve(checkpoint("moe"), *PEERS, before=functools.partial(fail_while, tmp_path / "failing"))
    first, group = server.answers(), trainers(1)
    for lacking, parameter in [("0.mlp.experts.3.up_proj", "w13_weight"), ("1.self_attn.k_proj", "qkv_proj")]:
        publish(group, 1, checkpoint("moe", 2), leave_out=[f"model.layers.{lacking}.weight"])
        with pytest.raises(mx.RefitError, match=f"no server has changed.* does not fill [^ ]*{parameter}"):
            update(group[0], server.url)
    assert (server.version, server.answers()) == ("default", first) and len(mx.MxClient().list_sources().instances) == 2

    (tmp_path / "failing").touch()
    publish(group, 2, checkpoint("moe", 2))
    with pytest.raises(mx.RefitError, match=r"out of memory.*stays paused"):
        update(group[0], server.url)
    assert server.version == "incomplete"
    (tmp_path / "failing").unlink()
    publish(group, 3, checkpoint("moe"))
    update(group[0], server.url)
    assert (server.version, server.answers()) == ("3", first)


@pytest.mark.sweep
def test_a_server_without_our_loader_says_how_to_start_it(checkpoint, trainers, serve):
    publish(group := trainers(1), 1, checkpoint("dense"))
    with pytest.raises(mx.RefitError, match=r"takes no refits\. Start it with"):
        update(group[0], serve(checkpoint("dense")).url)


def refit_with_the_draft(rank, version):
    """A scheduler's updater, around real runners. SGLang cannot speculate on a CPU."""
    from types import SimpleNamespace

    from modelexpress.engines.sglang.refit.rank import _Rank

    main = rank.runner
    rank.load_draft()
    updater = SimpleNamespace(
        tp_worker=SimpleNamespace(model_runner=main),
        draft_worker=SimpleNamespace(weight_update_runners=lambda: [("draft", rank.runner)]),
        flush_cache=lambda empty_cache: True,
        record_weight_version_after_update=lambda version: None,
    )
    ours = _Rank(updater, mx.Settings)
    return ours.answer(f'{{"run": "run", "version_id": "{version}"}}')["failure"] or ours.update(version)


def test_a_draft_is_refitted_with_its_model(checkpoint, trainers, start):
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path"]
    replica, fresh = (start(checkpoint("dense"), *flags, checkpoint("tied", seed), peers=False) for seed in (1, 2))
    draft = {f"draft.{name}": t for name, t in load_file(checkpoint("tied", 2) / "model.safetensors").items()}
    trainers(1)[0].publish(1, load_file(checkpoint("dense", 2) / "model.safetensors") | draft)
    assert replica.run(refit_with_the_draft, "1") == [""]
    assert replica.tensors() == fresh.load_draft()
