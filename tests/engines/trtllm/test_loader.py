"""Replicas of one rank, against the stand-in engine and a real registry."""

import dataclasses
import logging
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import modelexpress as mx
from modelexpress.load import storage_claim
from modelexpress.swarm.claim import LEASE_SECONDS
from tests.engines.trtllm import engine
from tests.engines.trtllm.model import write_checkpoint
from tests.support.hub import into_cache
from tests.support.processes import wait_until


@pytest.fixture
def expected(replica):
    """What the engine computes without us."""
    return replica(url=None).load().model()


def pulled(loader):
    return loader.checkpoint_loader.preloaded and not loader.checkpoint_loader.reads


def source_id(line):
    return re.search(r" id=(\w+)", line)[1]


def test_a_receiver_computes_what_storage_gives_and_becomes_a_source(replica, expected, lines):
    first = replica().load()
    assert first.model() == expected  # Serving changes scratch buffers, which must not spoil the share.
    second = replica().load()
    first.cleanup()
    third = replica().load()
    assert pulled(second) and pulled(third)
    assert second.model() == third.model() == expected
    projection = third.model.layers["0"].proj
    assert projection.v_proj.data_ptr() == projection.weight[32:].data_ptr()
    assert [line.split()[1] for line in lines()] == ["origin=storage", "origin=peer", "origin=peer"]
    assert 'shard="whole model" experts=0-3 transport=tcp' in lines()[1]


def test_the_log_line_shows_though_the_engine_sets_up_no_handler_for_it(replica, monkeypatch, caplog, capsys):
    caplog.set_level(logging.NOTSET, "modelexpress")
    monkeypatch.setattr(logging.getLogger("modelexpress"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("modelexpress"), "propagate", False)
    replica().load()
    assert capsys.readouterr().err.count("loaded: origin=storage") == 1


def test_a_failed_pull_ends_in_a_correct_storage_load(replica, expected, lines):
    replica().load().model.layers["1"].proj.table[-1] += 1
    target = replica().load()
    assert "failed its digest check" in lines()[-1]
    assert target.model() == expected


def test_a_preparation_that_fails_halfway_is_undone(replica, expected, lines):
    def prepare(model):
        engine.prepare_receiver(model)
        model.layers["0"].norm.weight.data = torch.zeros(1)
        raise KeyError("a bug")

    replica().load()
    target = replica()
    target.prepare = prepare
    assert target.load().model() == expected
    assert "unexpected KeyError" in lines()[-1]


@pytest.mark.parametrize("step", ["source_identity", "facts_of", "Snapshot", "weights_of", "describe_shard"])
def test_a_bug_of_ours_does_not_block_a_start(replica, expected, lines, monkeypatch, step):
    replica().load()
    monkeypatch.setattr(f"modelexpress.engines.trtllm.adapter.{step}", lambda *args: 1 / 0)
    assert replica().load().model() == expected
    assert len(lines()) == 2


def test_another_expert_map_is_refused(replica, lines):
    replica().load()
    target = replica()
    target.model.layers["1"].experts.initial_local_expert_ids.reverse()
    assert not pulled(target.load())
    assert "the expert map of layers.1.experts is 3,2,1,0 here and 0-3 there" in lines()[-1]


def test_replicas_of_a_model_that_loading_reshapes_do_not_wait_for_each_other(replica, expected, lines, monkeypatch):
    monkeypatch.setenv("MX_WAIT_TIMEOUT", "1")
    replica(quirk="reshapes").load()
    targets = [replica(quirk="reshapes").read() for _ in range(2)]
    assert [target.finish().model() for target in targets] == [expected] * 2
    assert all("its layout differs: layers.0.proj.scale" in line for line in lines()[1:])
    assert "MX_WAIT_TIMEOUT" not in lines()[-1]


def test_a_tensor_that_the_engine_moves_after_the_pull_is_followed(replica, expected):
    first = replica(quirk="moves").load()
    second = replica(quirk="moves").read()
    old_memory = weakref.ref(second.model.layers["0"].proj.scale.untyped_storage())
    second.finish()
    first.cleanup()
    third = replica(quirk="moves").load()
    assert pulled(third) and third.model() == expected
    assert old_memory() is None


def test_a_hook_that_alters_pulled_weights_stops_the_start(replica):
    source = replica(quirk="rewrites").load()
    with pytest.raises(mx.LoadError, match=r"hooks altered weights .* Use checkpoint_format HF"):
        replica(quirk="rewrites").load()
    source.cleanup()
    assert not pulled(replica(quirk="rewrites").load())


def test_a_cold_replica_waits_until_the_engine_has_published(replica, expected, caplog, lines, monkeypatch):
    renewals, call = [], storage_claim.StorageClaim._call
    monkeypatch.setattr(storage_claim, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(
        storage_claim.StorageClaim, "_call", lambda self, *args: renewals.append(self) or call(self, *args)
    )
    first = replica().read()
    holder, before = renewals[0], len(renewals)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(replica().load)
        wait_until(lambda: "waiting for" in caplog.text and renewals[before:].count(holder) > 2)
        assert not second.done() and not lines()
        first.finish()
        assert pulled(second.result(10)) and second.result().model() == expected


def test_an_engine_that_fails_while_loading_frees_the_claim(replica, caplog):
    caplog.set_level("INFO", "modelexpress")
    first = replica().read()
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(replica().load)
        wait_until(lambda: "waiting for" in caplog.text)
        first.cleanup()
        assert second.result(LEASE_SECONDS - 2).checkpoint_loader.reads == 1


def test_the_checkpoint_is_not_kept(replica, monkeypatch):
    load, read = torch.load, []

    def noting(file):
        weights = load(file)
        read.append(weakref.ref(weights["layers.0.proj.weight"]))
        return weights

    monkeypatch.setattr(torch, "load", noting)
    replica().read()
    assert read[0]() is None


def test_a_checkpoint_that_changes_while_it_is_read_is_not_shared(replica, folder, caplog):
    first = replica().read()
    write_checkpoint(Path(folder), seed=2)
    first.finish()
    write_checkpoint(Path(folder), seed=1)
    assert "the checkpoint changed while it was being read" in caplog.text
    assert not pulled(replica().load())


def test_a_snapshot_without_weight_files_starts_only_from_peers(replica, expected, tmp_path):
    snapshot = Path("models--org--tiny/snapshots", "a" * 40)
    (tmp_path / "bare" / snapshot).mkdir(parents=True)
    with pytest.raises(mx.LoadError, match="holds no weight files, and peers could not supply them: no source"):
        replica(str(tmp_path / "bare" / snapshot)).load()
    files = Path(write_checkpoint(tmp_path / "files"))
    (files / "model.safetensors.index.json").write_text("{}")  # It marks the usual set of weights.
    replica(str(into_cache(files, tmp_path / "whole" / snapshot))).load()
    assert replica(str(tmp_path / "bare" / snapshot)).load().model() == expected


@pytest.mark.parametrize("first_call", ["pre_reload_weights", "load_weights"])
def test_a_source_withdraws_before_a_weight_update(replica, tmp_path, lines, first_call):
    other = write_checkpoint(tmp_path / "other", seed=2)
    source, alone = replica().load(), replica(url=None).load()
    old_memory = weakref.ref(source.model.layers["0"].proj.table.untyped_storage())
    for loader in (source, alone):
        if first_call == "pre_reload_weights":
            engine.walk(loader.model, first_call)
            assert old_memory() is None
        # A model that has its aliases is loaded by the names that they give.
        weights = torch.load(f"{other}/pytorch_model.bin")
        loader.reload({**weights, "layers.0.next_layer_layernorm.weight": weights["layers.1.norm.weight"]})
        engine.walk(loader.model, "post_load_weights")
    assert source.model() == alone.model()
    assert "load_weights" not in vars(source.model)
    replica().load()
    assert "no source has this id and rank" in lines()[-1]


def test_a_model_whose_updates_cannot_be_seen_is_not_shared(replica, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("modelexpress.engines.trtllm.loader.before_reload", lambda *args: 1 / 0)
        replica().load()
    assert "would go unseen" in caplog.text and not pulled(replica().load())


def their_identity(**changes):
    def change(loader):
        identity = dataclasses.replace(loader.identity(), **changes)
        loader.identity = lambda: identity

    return change


def setting(path, value):
    *owner, name = path.split(".")
    return lambda loader: setattr(getattr(loader, owner[0]) if owner else loader, name, value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (setting("qualified", False), "has not qualified this model"),
        (setting("protocol", None), "has not qualified this model"),
        (setting("config.moe_load_balancer", object()), "load_balancer moves experts"),
        (setting("mapping.dwdp_size", 2), "dwdp_config moves experts"),
        (setting("llm_args.sleep_config", object()), "sleep_config lets TensorRT-LLM unmap"),
        (setting("llm_args.load_format", engine.LoadFormat.GMS), "GPU Memory Service"),
        (setting("checkpoint_loader.url", "registry:port"), "server_address='registry:port' is invalid"),
        (setting("llm_args", None), "lacks a field that the identity needs: .*load_format"),
        (lambda loader: delattr(loader.config, "moe_load_balancer"), "lacks a field .*moe_load_balancer"),
        (lambda loader: delattr(loader.mapping, "cp_config"), "lacks a field .*cp_config"),
        (their_identity(artifact_identity=None), "its source identity has no artifact_identity"),
        (their_identity(shard_fingerprint=None), "its source identity has no shard_fingerprint"),
        (their_identity(rank=1), "identity is for rank 1, and this is 0"),
    ],
)
def test_peers_are_off_with_a_reason(replica, expected, lines, change, reason):
    source, target = replica().load(), replica()
    change(target)
    assert target.load().model() == expected
    assert len(lines()) == 2 and re.search(f'^loaded: origin=storage shard=.* reason=".*{reason}', lines()[-1])
    source.cleanup()
    assert not pulled(replica().load())


def test_a_separate_draft_is_read_from_storage(replica, expected, folder, lines):
    replica().load()
    target = replica(draft=folder).load()
    assert target.checkpoint_loader.reads == 2 and target.model() == expected and len(lines()) == 2


def test_each_setting_changes_the_id_and_the_mount_point_does_not(replica, folder, tmp_path, lines, monkeypatch):
    changes = [
        lambda loader: None,
        setting("mapping.enable_lm_head_tp_in_adp", True),
        setting("mapping.pp_partition", [2]),
        setting("mapping.cp_config", {"cp_type": "HELIX"}),
        setting("mapping.enable_attention_dp", True),
        setting("config.moe_backend", "TRTLLM"),
        setting("abi", "layout-v2"),
        setting("protocol", 2),
        setting("native_kwargs", {"use_consolidated": True}),
        their_identity(shard_fingerprint="0" * 64),
        their_identity(artifact_identity={"digest": "0" * 64}),
        lambda loader: monkeypatch.setenv("MX_MODEL_REVISION", "r2"),
        lambda loader: monkeypatch.setattr(sys.modules["tensorrt_llm"], "__version__", "1.4.0"),
    ]
    (tmp_path / "mount").symlink_to(Path(folder).parent)
    replica(str(tmp_path / "mount" / Path(folder).name)).load()
    for change in changes:
        change(loader := replica())
        loader.load()
    ids = list(map(source_id, lines()))
    assert ids[0] == ids[1] and len(set(ids)) == len(changes)
    assert "differs in extra_parameters.enable_lm_head_tp_in_adp" in lines()[2]


def test_a_misspelt_setting_is_a_warning_though_the_engine_has_not_set_up_our_log(replica, monkeypatch, capsys):
    ours = logging.getLogger("modelexpress")
    monkeypatch.setattr(ours, "handlers", [])
    monkeypatch.setattr(ours, "propagate", False)
    monkeypatch.setenv("MX_REQUIRE_PEER", "1")
    replica().load()
    assert "[modelexpress] [W] MX_REQUIRE_PEER is not a setting" in capsys.readouterr().err
