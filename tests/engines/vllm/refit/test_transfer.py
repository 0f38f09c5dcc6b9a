"""The weight-transfer back end under vLLM's GPU worker, on each supported release. No engine generates here."""

import functools
import inspect
import operator
import random
import types

import pytest
import torch
import vllm
from safetensors.torch import load_file
from vllm.config import CUDAGraphMode, KVTransferConfig, WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import layerwise, record_metadata_for_reloading

import modelexpress as mx
from modelexpress.engines.vllm.refit.counting import _form_of_call, counting_once
from modelexpress.p2p_pb2 import SOURCE_STATUS_READY
from tests.engines.vllm.loading import Loading, listed
from tests.engines.vllm.training import failure_of_prefetch, failure_of_update, prefetch, publish, refit, update
from tests.support.processes import RemoteError
from tests.zoo.checkpoints import Maker
from tests.zoo.kernels import hopper
from tests.zoo.state import text_of

pytestmark = [pytest.mark.vllm, pytest.mark.refit]

FLAGS = ['--weight-transfer-config={"backend": "modelexpress"}']


def add_back_end(rank):
    config = WeightTransferConfig(backend="modelexpress")
    rank.worker.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
        config, rank.config, rank.worker.device, rank.model
    )


def is_incomplete(rank):
    return bool(rank.worker._incomplete_weight_updates)


@pytest.mark.parametrize(("mode", "storage"), [("layerwise", "auto"), ("default", "dummy")])
def test_an_update_a_failed_one_and_a_new_replica(mode, storage, checkpoint, trainers, start):
    environment = {"MX_STALL_TIMEOUT": "2"} | ({} if mode == "default" else {"VLLM_RELOAD_MODE": mode})
    plain = start(checkpoint("dense", 2), Loading, wait=False, load_format="auto")
    replica = start(checkpoint("dense"), Loading, flags=FLAGS, env={**environment, "MX_STORAGE_FORMAT": storage})
    replica.run(add_back_end)
    publish(trainers(2), 1, checkpoint("dense", 2))
    refit(replica, 1)
    assert replica.outputs() == plain.outputs()

    shared = set(listed())
    assert "the weights are unchanged" in replica.run(failure_of_update, 2)[0]
    assert set(listed()) == shared and replica.run(is_incomplete) == [False]
    joiner = start(checkpoint("dense"), Loading, flags=FLAGS, env={**environment, "MX_RUN": "run"})
    assert "origin=peer" in joiner.load_lines()[0][0] and joiner.outputs() == plain.outputs()

    for each in (replica, joiner):
        with pytest.raises(RemoteError, match="at version 1 of run, and a reload would serve the checkpoint"):
            each.call_worker("reload_weights")
        assert each.outputs() == plain.outputs()
    if storage == "auto":
        replica.call_worker("reload_weights", None, str(checkpoint("dense")))
        assert replica.outputs() != plain.outputs()


@pytest.mark.parametrize(("level", "load_format"), [(1, "auto"), (2, "modelexpress")])
def test_a_sleeping_rank_pulls_but_installs_only_once_awake(level, load_format, checkpoint, trainers, start):
    plain = start(checkpoint("dense", 2), Loading, wait=False, load_format="auto")
    replica = start(checkpoint("dense"), Loading, flags=FLAGS, load_format=load_format)
    replica.run(add_back_end)
    publish(group := trainers(2), 1, checkpoint("dense"))
    replica.call_worker("sleep", level)
    assert "weights are asleep" in replica.run(failure_of_prefetch, 1)[0]  # Loaders read tensors of the model.
    replica.call_worker("wake_up", ["weights"])
    refit(replica, 1)

    replica.call_worker("sleep", level)
    publish(group, 2, checkpoint("dense", 2))
    replica.run(prefetch, 2)
    group[0].wait()
    assert "weights are asleep" in replica.run(failure_of_update, 2)[0] and not sources()
    replica.call_worker("wake_up", ["weights"])
    replica.run(update, 2)
    assert replica.outputs() == plain.outputs() and sources() == (load_format == "modelexpress")


def sources():
    refs = mx.MxClient().list_sources(None, SOURCE_STATUS_READY).instances
    return sum(ref.model_name == "dense" for ref in refs)


def add_buffers(rank):
    """As Gemma 4 has a scalar from its checkpoint, and BERT has constant positions."""
    norm = rank.model.model.norm
    norm.register_buffer("layer_scalar", torch.full((1,), 7.0))
    norm.register_buffer("position_ids", torch.arange(3))
    record_metadata_for_reloading(norm)


def buffers(rank):
    return [buffer.tolist() for buffer in rank.model.model.norm.buffers()]


def test_a_buffer_is_filled_or_refused_or_keeps_its_values(checkpoint, trainers, start):
    replica, (trainer,) = start(checkpoint("dense"), Loading, flags=FLAGS, load_format="auto"), trainers(1)
    replica.run(add_buffers)
    replica.run(add_back_end)
    publish([trainer], 1, checkpoint("dense", 2))
    assert "does not fill model.norm.layer_scalar." in replica.run(failure_of_prefetch, 1)[0]
    replica.run(functools.partial(prefetch, optional="scalar"), 1)
    replica.run(update, 1)
    assert replica.run(buffers) == [[[7], [0, 1, 2]]]
    weights = load_file(checkpoint("dense") / "model.safetensors")
    trainer.publish(2, {**weights, "model.norm.layer_scalar": torch.full((1,), 3.0)})
    refit(replica, 2)
    assert replica.run(buffers) == [[[3], [0, 1, 2]]]


def test_a_tied_head_does_not_stand_in_for_the_embedding(checkpoint, trainers, start):
    replica, (trainer,) = start(checkpoint("tied"), Loading, flags=FLAGS), trainers(1)
    replica.run(add_back_end)
    weights = load_file(checkpoint("tied", 2) / "model.safetensors")
    trainer.publish(1, {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in weights.items()})
    assert "does not fill model.embed_tokens.weight" in replica.run(failure_of_prefetch, 1)[0]


def keep_copies(rank):
    """One layer plays four: each copy is of weights that the refit changes, in the form that vLLM gives it."""
    layer = rank.model.model.layers[0]
    first, second = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
    gate, shared = (types.SimpleNamespace(weight=weight.data[None]) for weight in (first, second))
    vars(layer).update(gate=gate, shared_expert_gate=shared, D=first.data, head_dim=1)
    layer.wk_weights_proj = types.SimpleNamespace(weight=second.data.view(2, -1))
    layer.q_conv1d, layer.k_conv1d, layer.v_conv1d = gate, shared, gate
    with torch.inference_mode():
        layer._merged_conv_weight = torch.cat([gate.weight, shared.weight, gate.weight])
        layer._combined_gate_weight = torch.cat([gate.weight, shared.weight])
        layer.D_bf16_cache, layer._wp_fp32 = first.clone(), second.view(2, -1)[1:].t().float()
    rank.copies = layer._combined_gate_weight, layer.D_bf16_cache, layer._wp_fp32, layer._merged_conv_weight


def values_of_copies(rank):
    return [copy.flatten().unique_consecutive().tolist() for copy in rank.copies]


def test_copies_that_layers_keep_of_their_weights_are_filled_again(checkpoint, trainers, start):
    replica, (trainer,) = start(checkpoint("dense"), Loading, flags=FLAGS, load_format="auto"), trainers(1)
    replica.run(keep_copies)
    replica.run(add_back_end)
    weights = load_file(checkpoint("dense") / "model.safetensors")
    weights["model.layers.0.input_layernorm.weight"].fill_(2)
    weights["model.layers.0.post_attention_layernorm.weight"].fill_(3)
    trainer.publish(1, weights)
    refit(replica, 1)
    assert replica.run(values_of_copies) == [[[2, 3], [2], [3], [2, 3, 2]]]


def turn_on(rank, section, name, value):
    """A CPU config refuses some of these."""
    setattr(operator.attrgetter(section)(rank.config), name, value)


def test_moving_experts_offloaded_weights_and_kv_stores_are_refused(checkpoint, trainers, start):
    replica = start(checkpoint("dense"), Loading, flags=FLAGS)
    replica.run(add_back_end)
    publish(trainers(1), 1, checkpoint("dense"))
    for section, name, cause in [
        ("parallel_config", "enable_eplb", "enable_eplb moves experts"),
        ("offload_config.uva", "cpu_offload_gb", "offloaded weights"),
        ("offload_config.prefetch", "offload_group_size", "offloaded weights"),
    ]:
        replica.run(turn_on, section, name, 1)
        assert cause in replica.run(failure_of_prefetch, 1)[0]
        replica.run(turn_on, section, name, 0)
    replica.run(turn_on, "kernel_config", "monokernel", True)
    assert "without --monokernel" in replica.run(failure_of_prefetch, 1)[0]
    replica.run(turn_on, "kernel_config", "monokernel", False)
    replica.run(name_a_kv_store)
    assert "LMCacheConnectorV1 has no reset_cache" in replica.run(failure_of_prefetch, 1)[0]


def hold_experts_as_triton_does(rank):
    """vLLM keeps Triton's MXFP4 experts in a plain attribute. Its kernels cannot be imported here."""
    vars(rank.model)["w13_weight"] = object()
    rank.config.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE


def test_experts_that_an_old_reload_moves_from_under_a_graph_are_refused(checkpoint, trainers, start):
    replica = start(checkpoint("dense"), Loading, flags=FLAGS, load_format="auto")
    replica.run(add_back_end)
    replica.run(hold_experts_as_triton_does)
    publish(trainers(1), 1, checkpoint("dense"))
    (failure,) = replica.run(failure_of_prefetch, 1)
    assert "Use 0.34 or later" in failure if vllm.__version__ < "0.34" else failure is None


def name_a_kv_store(rank):
    rank.config.kv_transfer_config = KVTransferConfig(kv_connector="LMCacheConnectorV1", kv_role="kv_both")


class Writes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = (torch.nn.Parameter(torch.ones(size), requires_grad=False) for size in (4, 1))

    def load_weights(self, weights):
        given, weight = dict(weights), self.weight
        weight.zero_()
        for _ in range(2):
            weight[:3].copy_(given["weight"])
        self.scale.weight_loader(self.scale, given["scale"])


def test_writes_past_a_weight_loader_are_kept_and_counted_once():
    from modelexpress.engines.vllm.refit import planning, reload

    record_metadata_for_reloading(model := Writes())
    address, tensors = model.weight.data_ptr(), [("weight", torch.full((3,), 2.0)), ("scale", torch.full((1,), 3.0))]
    config = types.SimpleNamespace(dtype=torch.float32, quantization=None)
    reload.install(model, config, torch.device("cpu"), tensors, planning.Plan([], [], writes_directly=True))
    assert (model.weight.tolist(), model.scale.tolist(), model.weight.data_ptr()) == ([2, 2, 2, 0], [3], address)


def install_and_die(rank, version):
    """The driver does not live to finish the update."""
    rank.worker.start_weight_update()
    rank.worker.update_weights({"version_id": version})


def test_a_version_that_is_published_again_after_it_was_pulled_is_pulled_again(checkpoint, trainers, start):
    plain = start(checkpoint("dense", 3), Loading, wait=False, load_format="auto")
    replica, group = start(checkpoint("dense"), Loading, flags=FLAGS), trainers(2)
    replica.run(add_back_end)
    publish(group, 1, checkpoint("dense", 2))
    replica.run(prefetch, 1)
    publish(group, 1, checkpoint("dense", 3))
    replica.run(update, 1)
    assert replica.outputs() == plain.outputs()


def served_revisions():
    client = mx.MxClient()
    refs = [ref for ref in client.list_sources(None, SOURCE_STATUS_READY).instances if ref.model_name == "dense"]
    return {client.get_metadata(ref.mx_source_id, ref.worker_id).identity.revision for ref in refs}


def schedule(seed):
    """Each has a dead driver that is followed by a change of the weights, and by the start of another update."""
    pick = random.Random(seed)
    changes = ["deep sleep", "reload", "light sleep"]
    steps = pick.choices(["refit", "dead driver", "join", *changes], k=8)
    at = pick.randrange(len(steps))
    return [*steps[:at], "dead driver", changes[seed % 3], "begin an update", "join", *steps[at:], "refit", "join"]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_is_served_under_a_versions_name_is_that_version(seed, checkpoint, trainers, start):
    plain = {n: start(checkpoint("dense", n), Loading, wait=False, load_format="auto") for n in (2, 3)}
    expected = {n: each.outputs() for n, each in plain.items()}
    replica, group, version = start(checkpoint("dense"), Loading, flags=FLAGS), trainers(2), 0
    replica.run(add_back_end)
    is_intact = False
    for step in schedule(seed):
        if step in ("refit", "dead driver"):
            version, is_intact = version + 1, True
            publish(group, version, checkpoint("dense", 2 + version % 2))
            replica.run(prefetch, version)
            replica.run(update if step == "refit" else install_and_die, version)
        elif step.endswith("sleep"):
            is_intact &= step == "light sleep"
            replica.call_worker("sleep", 1 if step == "light sleep" else 2)
            replica.call_worker("wake_up")
        elif step == "reload":
            is_intact = False
            replica.call_worker("reload_weights", None, str(checkpoint("dense")))
        elif step == "begin an update":
            replica.call_worker("start_weight_update")
            replica.call_worker("finish_weight_update")
        elif version:
            joiner = start(checkpoint("dense"), Loading, flags=FLAGS, env={"MX_RUN": "run"})
            assert joiner.outputs() == expected[2 + version % 2]
            assert ("origin=peer" in joiner.load_lines()[0][0]) == is_intact
            joiner.ranks[0].leave()
        names = {revision.partition("#")[0] for revision in served_revisions() if revision.startswith("run@")}
        assert names == ({f"run@{version}"} if is_intact else set()), step


def test_a_loaders_count_is_reused_only_for_the_same_calls_with_matrices():
    calls, known = [], {}

    def loader(param, loaded_weight, shard):
        calls.append(shard)
        param[: len(loaded_weight)].copy_(loaded_weight)

    def install(*given):
        calls.clear()
        bind, param = inspect.signature(loader).bind, torch.empty(4, 2, device="meta")
        with counting_once(known):
            return [layerwise.get_numel_loaded(loader, bind(param, torch.ones(shape), n))[0] for shape, n in given]

    same = ((1, 2), "q"), ((2, 2), "k"), ((3, 2), "v")
    assert install(*same) == [2, 4, 6] and calls == ["q", "k", "v"]
    assert install(*same) == [2, 4, 6] and calls == []
    assert install(same[0], ((4, 2), "k"), same[2]) == [2, 8, 6] and calls == ["k", "v"]
    assert _form_of_call(inspect.signature(loader).bind(torch.ones(2, 2), torch.ones(1), "scale")) is None


def test_a_loader_that_calls_another_is_counted_in_every_install():
    calls, known = [], {}

    def counted(loader):
        call = inspect.signature(loader).bind(torch.empty(4, 2, device="meta"), torch.ones(4, 2))
        return layerwise.get_numel_loaded(loader, call)[0]

    def inner(param, loaded_weight):
        calls.append("inner")
        param.copy_(loaded_weight)

    def outer(param, loaded_weight):
        calls.append(("outer", counted(inner)))

    for _ in range(2):
        with counting_once(known):
            counted(outer)
    assert calls == ["inner", ("outer", 8), ("outer", 8)]


def parameters(rank):
    return {name: text_of(parameter) for name, parameter in rank.model.named_parameters()}


def test_each_rank_gets_the_last_scales_of_its_fp8_experts(trainers, start, spawn, tmp_path):
    """The gate and up projections of an expert load one scale twice, which vLLM counts twice."""
    for seed in (1, 2):
        spawn(Maker, tmp_path / "log").make("FP8, experts, Triton", tmp_path / str(seed), seed)
    flags, options = [*FLAGS, "-ep", "--moe-backend=triton"], {"tensor_parallel_size": 2, "before": hopper}
    plain = start(tmp_path / "2", Loading, flags=flags, wait=False, load_format="auto", **options)
    replica, group = start(tmp_path / "1", Loading, flags=flags, **options), trainers(2)
    replica.run(add_back_end)
    first = replica.run(parameters)
    for version, expected in [(2, plain.wait().run(parameters)), (1, first)]:
        publish(group, version, tmp_path / str(version))
        assert replica.run(parameters) != expected
        refit(replica, version)
        assert replica.run(parameters) == expected
