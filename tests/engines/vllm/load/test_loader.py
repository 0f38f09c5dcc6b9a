"""The contract between vLLM and the loader, and the hooks around sleep and reloads."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import tests.engines.vllm.preload  # noqa: F401  # isort: skip
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.v1.worker.gpu_worker import Worker

from modelexpress.engines.vllm.hooks import WORKER_HOOKS
from modelexpress.engines.vllm.identity import command
from tests.engines.vllm.checkpoints import sealed_and_weightless
from tests.engines.vllm.loading import Loading, listed
from tests.support.processes import RemoteError

pytestmark = pytest.mark.vllm


@pytest.fixture
def load(start):
    return lambda model, **options: start(model, kind=Loading, **options).ranks[0]


@pytest.fixture
def source(load, checkpoint, registry):
    return load(checkpoint("dense"))


def test_storage_then_a_weightless_peer_through_the_alias(load, checkpoint, registry, config_of, tmp_path):
    full, bare = sealed_and_weightless(checkpoint("dense"), tmp_path)
    source, target = load(full), load(bare, load_format="mx")
    source_id = command.resolve(config_of(full, "--worker-cls", "tests.engines.vllm.loading.DeviceWorker"))[
        0
    ].mx_source_id
    assert listed() == [(source_id, 0)] * 2
    (from_storage,), (from_peer,) = source.log(), target.log()
    assert f"origin=storage id={source_id} rank=0" in from_storage and "reason=" in from_storage
    assert all(part in from_peer for part in ("origin=peer", f"id={source_id}", "shard=", "bytes=", "rate="))
    assert target.outputs() == source.outputs() == load(full, load_format="auto").outputs()


def test_a_hub_target_downloads_no_weight_file(load, registry, tmp_path):
    name = "distilbert/distilgpt2"
    flags = ["--hf-overrides", '{"activation_function": "relu"}']  # vLLM's own wheel has no CPU kernel for its GELU.
    load(name, flags=flags)
    target = load(name, flags=[*flags, "--download-dir", str(tmp_path)])
    assert "origin=peer" in target.log()[0] and not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"MX_SERVER_ADDRESS": ""}, "MX_SERVER_ADDRESS is not set"),
        ({"MX_TRANSFER_TIMEOUT": "-1"}, "MX_TRANSFER_TIMEOUT='-1' is invalid"),
        ({"MX_STORAGE_FORMAT": "dummy"}, "dummy weights are never shared"),
    ],
)
def test_with_peers_off_it_reads_storage_says_why_and_shares_nothing(load, checkpoint, registry, env, reason):
    (line,) = load(checkpoint("dense"), env=env).log()
    assert "origin=storage" in line and reason in line and not listed()


def break_the_pull():
    from modelexpress.pull.progress import PullProgress

    PullProgress.verify = lambda *args: 1 / 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"env": {"MX_SERVER_ADDRESS": ""}}, "MX_SERVER_ADDRESS is not set"),
        ({"env": {"MX_TRANSFER_TIMEOUT": "-1"}}, "MX_TRANSFER_TIMEOUT='-1' is invalid"),
        ({"env": {"MX_STORAGE_FORMAT": "tensorizer"}}, "we cannot tell what the tensorizer loader reads"),
        ({"flags": ["--dtype=float32"]}, "no source has this id"),
        ({"before": break_the_pull}, "unexpected ZeroDivisionError"),
    ],
)
def test_with_peers_required_it_fails_instead(source, load, checkpoint, monkeypatch, options, reason):
    monkeypatch.setenv("MX_REQUIRE_PEERS", "true")
    with pytest.raises(RemoteError, match=f"MX_REQUIRE_PEERS forbids reading storage, and .*{reason}"):
        load(checkpoint("dense"), **options)


def test_one_rank_that_requires_peers_keeps_every_rank_from_storage(start, checkpoint, registry):
    options = {"env_by_rank": {1: {"MX_REQUIRE_PEERS": "true"}}, "pipeline_parallel_size": 2}
    for rank in start(checkpoint("dense"), kind=Loading, wait=False, **options).ranks:
        with pytest.raises(RemoteError, match="MX_REQUIRE_PEERS forbids reading storage"):
            rank.finish()


def test_a_long_load_names_the_limit_only_where_vllm_has_one(load, checkpoint, registry, monkeypatch):
    monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "1")
    for seed, has_limit in enumerate([False, True], 1):
        load(checkpoint("dense", seed), env={"MX_MAX_UPLOAD_RATE": "500kB/s"})
        log = load(checkpoint("dense", seed), env={"VLLM_USE_RUST_FRONTEND": str(int(has_limit))}).log()
        assert sum("Raise VLLM_ENGINE_READY_TIMEOUT_S" in line for line in log) == has_limit
        assert "origin=peer" in log[-1]


def live_models(rank):
    import gc

    gc.collect()
    models = [item for item in gc.get_objects() if type(item) is type(rank.model)]
    return [sum(parameter.numel() for parameter in model.parameters()) > 0 for model in models].count(True)


def test_a_bug_of_ours_costs_a_rebuild_and_leaves_one_model(source, load, checkpoint):
    target = load(checkpoint("dense"), before=break_the_pull)
    assert "origin=storage" in target.log()[-1] and "unexpected ZeroDivisionError" in target.log()[-1]
    assert target.outputs() == source.outputs() and target.run(live_models) == 1


def test_a_model_built_for_torch_compile_matches_an_eager_one_and_can_be_rebuilt(source, load, checkpoint):
    compiled = {"flags": ["--no-enforce-eager"], "env": {"TORCH_COMPILE_DISABLE": "0"}}
    target, rebuilt = (load(checkpoint("dense"), before=before, **compiled) for before in (None, break_the_pull))
    assert "origin=peer" in target.log()[-1] and "origin=storage" in rebuilt.log()[-1]
    assert target.outputs() == rebuilt.outputs() == source.outputs() and rebuilt.run(live_models) == 1


def name_a_second_checkpoint():
    """As Ultravox does for its language model."""
    from vllm.model_executor.model_loader import DefaultModelLoader

    create_model = DefaultModelLoader.__base__.create_model

    def create(*args, **kwargs):
        model = create_model(*args, **kwargs)
        model.secondary_weights = [DefaultModelLoader.Source(os.environ["SECOND"], revision=None)]
        return model

    DefaultModelLoader.__base__.create_model = create


def test_a_second_checkpoint_that_the_model_reads_must_match_too(load, checkpoint, registry):
    lines = [
        load(checkpoint("dense"), before=name_a_second_checkpoint, env={"SECOND": str(checkpoint("dense", seed))}).log()
        for seed in (2, 2, 3)
    ]
    assert "origin=peer" in lines[1][-1] and "its layout differs: the checkpoint for" in lines[2][-1]


def edit_the_checkpoint_while_it_is_read():
    from vllm.model_executor.model_loader import DefaultModelLoader

    load_weights = DefaultModelLoader.load_weights

    def load_then_touch(self, model, model_config):
        load_weights(self, model, model_config)
        os.utime(Path(model_config.model, "model.safetensors"), (5, 5))

    DefaultModelLoader.load_weights = load_then_touch


def test_a_checkpoint_that_changes_during_the_load_is_not_shared(load, checkpoint, registry, tmp_path):
    model = shutil.copytree(checkpoint("dense"), tmp_path / "dense")
    assert "changed while it was being read" in load(model, before=edit_the_checkpoint_while_it_is_read).log()[0]
    assert not listed()


def test_a_draft_on_the_last_stage_neither_waits_for_the_others_nor_displaces_its_model(start, checkpoint, registry):
    replicas = [start(checkpoint("dense"), kind=Loading, pipeline_parallel_size=2) for _ in range(2)]
    before = replicas[1].outputs()
    first, second = (replica.ranks[1].load_draft(checkpoint("dense", 2)) for replica in replicas)
    assert first == second != before[1]
    assert replicas[0].outputs() == replicas[1].outputs() == before
    assert [[line.split()[1] for line in lines] for lines in replicas[1].log()] == [["origin=peer"] * n for n in (1, 2)]
    assert len(listed()) == 6 and len({source_id for source_id, _ in listed()}) == 2


def use_the_standalone_calls(rank):
    loader = get_model_loader(rank.config.load_config)
    loader.download_model(rank.config.model_config)
    names = [name for name, _ in loader.get_all_weights(rank.config.model_config, rank.model)]
    with set_current_vllm_config(rank.config):
        rank.config.compilation_config.static_forward_context.clear()
        fresh = loader.create_model(rank.config, rank.config.model_config)
        loader.load_weights(fresh, rank.config.model_config)
    embeddings = fresh.model.embed_tokens.weight, rank.model.model.embed_tokens.weight
    return "lm_head.weight" in names and torch.equal(embeddings[0].bfloat16(), embeddings[1])


def test_the_other_loader_calls_go_to_storage(source):
    assert source.run(use_the_standalone_calls)


def test_every_hooked_method_is_one_of_vllms():
    assert [name for name in WORKER_HOOKS if not callable(getattr(Worker, name, None))] == []


def test_a_light_sleep_withdraws_first_and_shares_again_once_the_weights_are_back(source, load, checkpoint):
    expected = source.outputs()
    assert source.call_worker("sleep", 1) == []
    source.call_worker("wake_up", ["kv_cache"])
    assert not listed()
    source.call_worker("wake_up", ["weights"])
    target = load(checkpoint("dense"))
    assert "origin=peer" in target.log()[0] and target.outputs() == expected


def test_after_a_deep_sleep_only_a_reload_of_the_same_weights_shares_again(source, load, checkpoint):
    expected = source.outputs()
    assert source.call_worker("sleep", 2) == []
    source.call_worker("wake_up")
    assert not listed() and "changed during sleep" in source.log()[-1]
    source.call_worker("reload_weights")
    target = load(checkpoint("dense"))
    assert "origin=peer" in target.log()[0] and target.outputs() == expected


def reload_one_tensor(rank):
    seen = []

    def weights():
        seen.append(listed())
        yield "model.norm.weight", torch.full_like(rank.model.model.norm.weight, 3)

    rank.call_worker("reload_weights", weights(), None, False)
    return seen


def write_as_an_rl_framework_does(rank):
    rank.model.load_weights([("model.norm.weight", torch.full_like(rank.model.model.norm.weight, 3))])
    return [listed()]


@pytest.mark.parametrize("change", [reload_one_tensor, write_as_an_rl_framework_does])
def test_other_weights_are_withdrawn_before_they_land_and_stay_so(source, change):
    assert listed() and source.run(change) == [[]] and not listed()


def test_a_source_whose_warm_up_changes_a_tensor_withdraws_and_names_it(source):
    source.call_worker("compile_or_warm_up_model")
    assert listed()
    source.call_worker("compile_or_warm_up_model", "model.norm.weight")
    assert not listed() and "model.norm.weight changed during warm-up" in source.log()[-1]


def test_ray_workers_get_our_settings_but_not_our_host(monkeypatch):
    from vllm.ray.ray_env import get_env_vars_to_copy

    from modelexpress.engines.vllm.plugin import register

    settings = {"MX_SERVER_ADDRESS": "r:1", "MX_WORKER_HOST": "n", "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY": "THEIRS"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    register()
    assert get_env_vars_to_copy() & {"MX_SERVER_ADDRESS", "MX_WORKER_HOST", "THEIRS"} == {"MX_SERVER_ADDRESS", "THEIRS"}

    listed = os.environ["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"]
    monkeypatch.setenv("MX_TOPOLOGY", "rack=1")
    register()
    assert os.environ["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"] == listed  # It is part of vLLM's compile key.


@pytest.mark.generates
@pytest.mark.parametrize("through", ["model", "MX_MODEL_URI"])
def test_an_object_store_is_read_once_through_the_streamer(load, checkpoint, registry, stack, tmp_path, through):
    from tests.support.stores import s3_server

    client, env = stack.enter_context(s3_server())
    for path in checkpoint("dense", 2).iterdir():
        client.upload_file(path, "models", f"tiny/{path.name}")
    env["VLLM_ASSETS_CACHE"] = str(tmp_path)
    model, env = (
        ("s3://models/tiny", env) if through == "model" else (checkpoint("dense"), {**env, through: "s3://models/tiny"})
    )
    source, target = load(model, env=env), load(model, env=env)
    assert "origin=storage" in source.log()[0] and "origin=peer" in target.log()[0]
    assert target.outputs() == load(checkpoint("dense", 2), load_format="auto").outputs()
