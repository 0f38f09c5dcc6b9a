"""Updates of real vLLM engines. The reference is always an engine that vLLM has loaded from the checkpoint."""

import functools
import re
import signal
import types

import pytest
import torch
import transformers
from safetensors.torch import load_file

import modelexpress as mx
import modelexpress_rl as rl
from modelexpress.p2p_pb2 import SOURCE_STATUS_READY
from tests.engines.vllm.checkpoints import without_weights
from tests.engines.vllm.load.test_generation import TP2_EP, flip_bits, origins
from tests.engines.vllm.loading import listed
from tests.engines.vllm.ranks import reduce_like_a_server
from tests.engines.vllm.training import (
    REFIT,
    failure_of_prefetch,
    failure_of_update,
    prefetch,
    publish,
    refit,
    sabotage,
    update,
)
from tests.refit.parties import TrainerRank
from tests.support.processes import RemoteError, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.refit]

JOIN = {"MX_RUN": "run"}
DP2_EP = {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture
def expected(start):
    def expected(model, **options):
        plain = start(model, load_format="auto", **options)
        answers = plain.answers()
        plain.kill()
        return answers

    return expected


def addresses(rank):
    model = rank.worker.get_model()
    return {name: tensor.data_ptr() for name, tensor in [*model.named_parameters(), *model.named_buffers()]}


def supply_fp8_kernel():
    """The CPU build has no kernel that quantises weights."""
    from vllm import _custom_ops

    def quantise(tensor, scale):
        return (tensor.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    _custom_ops.scaled_fp8_quant = quantise


ONLINE_FP8 = {"quantization": "fp8", "before": supply_fp8_kernel}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(pytest.param(kind, {}, id=kind) for kind in ["tied", "gpt-oss"]),
        pytest.param("mla", {"attention_backend": "CPU_MLA"}, id="mla"),
        pytest.param("fp8", {"before": supply_fp8_kernel}, id="fp8"),
        pytest.param("dense", ONLINE_FP8, id="online-fp8"),
    ],
)
def test_packed_and_derived_tensors_are_redone_and_shared(kind, options, checkpoint, trainers, start, expected):
    replica = start(checkpoint(kind), **REFIT, **options)
    first, places, old_id, group = replica.answers(), replica.run(addresses), listed(), trainers(2)
    publish(group, 1, checkpoint(kind, 2))
    refit(replica, 1)
    assert replica.answers() == expected(checkpoint(kind, 2), **options) != first
    assert replica.run(addresses) == places and not set(old_id) & set(listed())

    joiner = start(checkpoint(kind), env=JOIN, **REFIT, **options)
    assert origins(joiner) == [["peer"]] and joiner.answers() == replica.answers(), replica.log() + joiner.log()
    publish(group, 2, checkpoint(kind))
    for each in (replica, joiner):
        refit(each, 2)
        assert each.answers() == first and not [line for line in each.log()[0] if "not shared" in line]


def test_an_engine_with_another_loader(checkpoint, trainers, start, expected):
    replica = start(checkpoint("tied"), load_format="auto", **REFIT)
    publish(trainers(1), 1, checkpoint("tied", 2))
    replica.run(prefetch, None)
    replica.run(update, 1)
    assert replica.answers() == expected(checkpoint("tied", 2))


@pytest.mark.sweep
def test_the_example(registry, start, tmp_path):
    """FSDP2 and real servers. Only the fresh engines are started in our quicker way."""
    from examples.refit import run

    def fresh_answers(folder, layout):
        options = DP2_EP if layout == "dp2-ep" else {"tensor_parallel_size": 2, "before": reduce_like_a_server}
        plain = start(folder, load_format="auto", skip_tokenizer_init=True, **options)
        answers = plain.answers()[0]
        plain.kill()
        return [{f"token_id:{token}": logprob for token, logprob in rivals.items()} for _, rivals in answers]

    assert run.main(tmp_path, registry.address, fresh_answers)
    assert (tmp_path / "late.log").read_text().count("loaded: origin=peer") == 2
    pulls = re.findall(r'pulled: .* as_deltas="([^"]+)"', (tmp_path / "dp2-ep.log").read_text())
    assert len(pulls) == 8 and set(pulls) != {"0 B"}


def test_the_old_version_serves_during_a_pull_and_after_it_fails(checkpoint, registry, start, spawn, expected):
    replica, second = start(checkpoint("moe"), **DP2_EP, **REFIT), spawn(TrainerRank, 1, 2)
    before = replica.answers()
    with mx.Trainer("run", 0, 2) as first:
        publish([first], 0, checkpoint("moe"))
        second.run(publish_on, 0, checkpoint("moe"))
        refit(replica, 0)
        shared = mx_sources("moe")

        publish([first], 1, checkpoint("moe", 2))
        second.run(publish_on, 1, checkpoint("moe", 2))
        second.signal(signal.SIGSTOP)
        replica.run(prefetch, 1)
        assert replica.answers() == before and replica.run(is_pulling) == [True, True]
        second.kill()
        for failure in replica.run(failure_of_update, 1):
            assert re.search("was not installed, and the weights are unchanged.*trainer rank 1", failure)
        assert replica.answers() == before and mx_sources("moe") == shared and len(shared) == 2

        spawn(TrainerRank, 1, 2).run(publish_on, 1, checkpoint("moe", 2))
        refit(replica, 1)
    assert replica.answers() == expected(checkpoint("moe", 2), **DP2_EP)


def is_pulling(rank):
    return rank.worker.modelexpress_pull_report()["is_pulling"]


def publish_on(rank, version, folder):
    publish([rank.trainer], version, folder)


def test_when_one_rank_fails_to_install_all_do_and_the_next_update_repairs_it(checkpoint, trainers, start, expected):
    replica = start(checkpoint("moe"), env={"MX_TRANSFER_TIMEOUT": "10"}, **TP2_EP, **REFIT)
    group = trainers(2)
    publish(group, 1, checkpoint("moe", 2))
    replica.run(prefetch, 1)
    replica.ranks[1].run(sabotage)
    assert all(
        re.search("install of version 1 of run failed.*out of memory", f) for f in replica.run(failure_of_update, 1)
    )
    assert not mx_sources("moe")
    for failure in replica.run(failure_of_a_step):
        assert "holds a mixture of weights" in failure

    refit(replica, 1)
    assert replica.answers() == expected(checkpoint("moe", 2), **TP2_EP) and len(mx_sources("moe")) == 2

    replica.ranks[1].signal(signal.SIGSTOP)
    assert "has died or hangs" in replica.ranks[0].begin("run", failure_of_update, 1).finish(40)


def failure_of_a_step(rank):
    with pytest.raises(mx.RefitError) as caught:
        rank.worker.execute_model(types.SimpleNamespace(total_num_scheduled_tokens=1))
    return str(caught.value)


def mx_sources(model_name):
    refs = mx.MxClient().list_sources(None, SOURCE_STATUS_READY).instances
    return {(ref.mx_source_id, ref.worker_rank) for ref in refs if ref.model_name == model_name}


def test_a_version_that_lacks_a_tensor_is_refused(checkpoint, trainers, start):
    replica = start(checkpoint("moe"), **REFIT)
    before, group = replica.answers(), trainers(1)
    replica.run(prefetch, None)
    for version, (lacking, parameter) in enumerate(
        [("0.mlp.experts.3.up_proj", "w13_weight"), ("1.self_attn.k_proj", "qkv_proj"), ("1.input_layernorm", "norm")]
    ):
        publish(group, version, checkpoint("moe", 2), leave_out=[f"model.layers.{lacking}.weight"])
        assert re.search(f"unchanged: .* does not fill [^ ]*{parameter}", replica.run(failure_of_update, version)[0])
        assert replica.answers() == before
    with pytest.raises(mx.RefitError, match="does not fill"):
        group[0].wait()
    replica.run(functools.partial(prefetch, optional="layernorm|w2_weight"), 2)
    replica.run(update, 2)
    assert replica.answers() != before and not mx_sources("moe")

    # A layer cannot keep one parameter while it gets another.
    publish(
        group, 3, checkpoint("moe"), leave_out=[f"model.layers.0.mlp.experts.{n}.down_proj.weight" for n in range(8)]
    )
    replica.run(functools.partial(prefetch, optional="layernorm|w2_weight"), 3)
    assert re.search("unchanged: .* does not fill [^ ]*w2_weight", replica.run(failure_of_update, 3)[0])


def test_mla_is_refused_where_vllm_chooses_its_amx_kernel(checkpoint, trainers, start):
    replica = start(checkpoint("mla"), **REFIT)
    publish(trainers(1), 1, checkpoint("mla", 2))
    (failure,) = replica.run(failure_of_prefetch, 1)
    assert ("--attention-backend CPU_MLA" in (failure or "")) == torch.cpu._is_amx_tile_supported()


def test_int8_is_refused_on_the_cpu(checkpoint, trainers, start):
    replica = start(checkpoint("int8"), **REFIT)
    publish(trainers(1), 1, checkpoint("int8", 2))
    assert "vLLM cannot reload its CPU kernel" in replica.run(failure_of_prefetch, 1)[0]


def test_a_head_that_vllm_has_tied_takes_only_the_embeddings_values(checkpoint, trainers, start, tmp_path):
    replica, group = start(checkpoint("stored-twice"), **REFIT), trainers(1)
    before = replica.answers()
    publish(group, 1, checkpoint("falsely-tied", 2))
    replica.run(prefetch, 1)
    assert re.search("unchanged: lm_head.weight and .* differ", replica.run(failure_of_update, 1)[0])
    with pytest.raises(RemoteError, match=r"lm_head.weight and .* differ"):
        start(without_weights(checkpoint("stored-twice"), tmp_path), env=JOIN)
    publish(group, 2, checkpoint("stored-twice", 2))
    refit(replica, 2)
    assert replica.answers() != before


def test_a_new_replica_joins_from_the_trainer_or_not_at_all(checkpoint, trainers, start, expected):
    base = start(checkpoint("moe"), pipeline_parallel_size=2)
    with pytest.raises(RemoteError, match=r"no replica serves run, and .* lists no trainer"):
        start(checkpoint("moe"), env={**JOIN, "MX_STALL_TIMEOUT": "1"}, pipeline_parallel_size=2)
    base.kill()
    group = trainers(2)
    publish(group, 3, checkpoint("moe", 2))
    first = start(checkpoint("moe"), env=JOIN, pipeline_parallel_size=2)
    assert first.answers() == expected(checkpoint("moe", 2), pipeline_parallel_size=2)

    publish(group, 4, checkpoint("moe"))
    second = start(checkpoint("moe"), env=JOIN, pipeline_parallel_size=2)
    assert origins(second) == [["peer"]] * 2 and second.answers() == first.answers()
    assert second.run(reported_version) == ["3", "3"]

    second.kill()
    first.run(flip_bits, "w2_weight")
    pinned = {"env": {"MX_RUN": "run@3", "MX_STALL_TIMEOUT": "3"}, "pipeline_parallel_size": 2}
    with pytest.raises(RemoteError, match=r"nobody can supply version 3 of run.* holds 4"):
        start(checkpoint("moe"), **pinned)

    served = re.search(r" id=(\w+)", first.load_lines()[0][0])[1]
    first.kill()
    wait_until(lambda: served not in dict(listed()))
    with pytest.raises(RemoteError, match=r"no replica serves run@3.* holds 4"):
        start(checkpoint("moe"), **pinned)


def test_a_replica_that_quantises_as_it_loads_joins_from_the_trainer(checkpoint, trainers, start, expected):
    publish(trainers(2), 1, checkpoint("dense", 2))
    joiner = start(checkpoint("dense"), env=JOIN, **ONLINE_FP8)
    assert joiner.answers() == expected(checkpoint("dense", 2), **ONLINE_FP8)


def reported_version(rank):
    return rank.llm.llm_engine.engine_core.engine_core.get_weight_version()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": JOIN, "load_format": "auto"}, "MX_RUN needs --load-format modelexpress"),
        ({"env_by_rank": {1: JOIN}, "tensor_parallel_size": 2}, "MX_RUN is '' on this rank"),
    ],
)
def test_the_checkpoint_is_never_served_in_place_of_a_run(options, message, checkpoint, trainers, start):
    publish(trainers(1), 1, checkpoint("dense", 2))
    with pytest.raises(RemoteError, match=message):
        start(checkpoint("dense"), **options)


def test_a_version_with_one_name_fewer_is_planned_again(checkpoint, trainers, start, expected):
    replica, (trainer,) = start(checkpoint("tied"), **REFIT), trainers(1)
    first = replica.answers()
    trainer.publish(1, transformers.AutoModelForCausalLM.from_pretrained(checkpoint("tied", 2)).state_dict())
    refit(replica, 1)
    assert replica.answers() != first
    trainer.publish(2, transformers.AutoModelForCausalLM.from_pretrained(checkpoint("tied")).named_parameters())
    refit(replica, 2)
    trainer.wait()
    assert replica.answers() == first
    trainer.publish(3, {"unheard.of": torch.ones(1)})
    assert re.search("unchanged: the engine cannot load .*unheard", replica.run(failure_of_update, 3)[0])


def initialise_as_upstream(rank, server_url):
    info = {"model_name": "a model", "server_url": server_url, "object_storage_type": "S3", "lease_ttl_seconds": None}
    rank.worker.init_weight_transfer_engine({**info, "initial_base_version_id": "0", "seed_checkpoint_path": "/seed"})


def test_upstreams_trainer_updates_an_engine_through_a_store(checkpoint, registry, start, stack, tmp_path):
    replica = start(checkpoint("dense"), **REFIT)
    first, store = (
        replica.answers(),
        rl.ObjectStorageConfig(rl.ObjectStorageType.S3, str(tmp_path / "store"), "0", "/seed"),
    )
    config = rl.ModelExpressTrainerConfig(model_name="a model", object_storage=store)
    trainer = stack.enter_context(rl.ModelExpressTrainerClient.initialize(config))
    replica.run(initialise_as_upstream, trainer.server_url)
    for seed in (2, 1):
        buckets = [[pair] for pair in load_file(checkpoint("dense", seed) / "model.safetensors").items()]
        trainer.stage_shard(version=rl.WeightVersionRef(str(seed)), hf_tensor_iter=iter(buckets)).publish()
    trainer.close()
    for seed in (2, 1):
        replica.run(update, str(seed))
        assert (replica.answers() == first) == (seed == 1)
