"""Versions that pass through an object store, to rollouts that have a registry of their own."""

import random
import shutil

import pytest
import torch

import modelexpress as mx
from modelexpress.engines.refit.follower import Follower
from modelexpress.errors import SettingsError
from modelexpress.refit.trainer import upload
from tests.refit.parties import moe, rows_of
from tests.support import stores
from tests.support.processes import ROOT

pytestmark = pytest.mark.refit


def small(seed, changed=0.0):
    return moe(seed, changed, hidden=64)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(upload, "_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(upload, "_OBJECT_BYTES", 100_000)
    monkeypatch.setattr(upload, "POLL_SECONDS", 0.01)


@pytest.fixture
def far(rollout, start_registry):
    address = start_registry().address

    def far(store, *select, **position):
        settings = {"server_address": address, "refit_store": str(store), "stall_timeout": 0.2}
        return rollout(*select, settings=settings, **position)

    return far


def publish(group, version, weights, **options):
    group.publish(version, weights, **options)
    group[-1].wait()


@pytest.mark.slow
def test_s3_carries_versions_and_deltas_after_the_trainer_has_gone(trainers, far, monkeypatch):
    with stores.s3_server() as (_, environment):
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, environment[name])
        url = f"s3://models/a prefix/?endpoint={environment['AWS_ENDPOINT_URL']}&region=us-east-1"
        group, reader = trainers(2, refit_store=url), far(url, tp=(1, 2), ep=(3, 4))
        publish(group, "../1", small(1), base=0)
        publish(group, 2, small(2, 0.01), base="../1")
        for trainer in group:
            trainer.close()
        whole = reader.update("../1").bytes_by_source.total()
        assert reader.holds(small(1)) and whole < sum(tensor.nbytes for tensor in small(1).values()) / 2
        pulled = reader.update(2)
        assert reader.holds(small(2, 0.01)) and pulled.delta_bytes == pulled.bytes_by_source.total() < whole / 10


@pytest.mark.slow
def test_a_reader_at_any_version_reaches_any_other(trainers, far, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "_MOST_DELTAS", 4)
    group, generator, versions = trainers(3, refit_store=str(tmp_path)), random.Random(0), []
    for step in range(12):
        versions.append(small(step + 2, generator.choice([0.001, 0.02, 0.02, 0.9])) if step % 5 else small(1))
        publish(group, step, versions[-1], base=step - 1 if step != 7 else None)
    reader = far(tmp_path, tp=(0, 2), ep=(1, 2))
    for step in [11, *generator.choices(range(12), k=20)]:
        reader.update(step)
        assert reader.holds(versions[step]), step


def test_the_ranks_of_two_jobs_are_never_combined(trainers, far, tmp_path):
    publish(old := trainers(2, refit_store=str(tmp_path)), 1, small(1))
    for trainer in old:
        trainer.close()
    new, reader = trainers(2, refit_store=str(tmp_path), transfer_timeout=0.5), far(tmp_path)
    new[1].close()
    new[0].publish(1, small(2))
    with pytest.raises(mx.RefitError, match="rank 1 is missing"):
        new[0].wait()
    new[0].close()
    reader.update(1)
    assert reader.holds(small(1))


@pytest.mark.parametrize(("name", "cause"), [("0", "damaged in the store"), ("index", "is damaged")])
def test_damage_is_refused_and_a_whole_version_repairs_it(name, cause, trainers, far, tmp_path):
    group, reader = trainers(1, refit_store=f"file://{tmp_path}"), far(tmp_path)
    publish(group, 1, small(1))
    (path,) = tmp_path.glob(f"v1/run/ranks/*/{name}")
    path.write_bytes(path.read_bytes()[:500] + b"damage" + path.read_bytes()[506:])
    with pytest.raises(mx.RefitError, match=cause):
        reader.update(1)
    with pytest.raises(mx.RefitError, match="version 2 of run is not in"):
        reader.update(2)
    publish(group, 2, small(1))
    reader.update(2)
    assert reader.holds(small(1))


def test_an_earlier_jobs_version_of_that_name_is_not_taken_for_the_trainers(trainers, far, tmp_path):
    publish(old := trainers(1, refit_store=str(tmp_path)), 1, small(1))
    old[0].close()
    publish(new := trainers(1), 1, small(2))
    follower = Follower(far(tmp_path).receiver, None, "a rank", 5)
    with pytest.raises(mx.RefitError, match="not what the trainer has just published"):
        follower.prefetch("1", token=new[0].awaited.publication.token)


def test_a_rank_that_runs_ahead_costs_no_version(trainers, far, tmp_path):
    first, second = trainers(2, refit_store=str(tmp_path))
    for trainer, version in [(first, 1), (second, 1), (second, 2), (first, 2)]:
        trainer.publish(version, rows_of(small(version), trainer.rank, 2))
    first.wait()
    (reader := far(tmp_path)).update(1)
    assert reader.holds(small(1))


def test_a_store_that_cannot_be_used_names_the_cause(trainers, tmp_path):
    for url in ("bucket/prefix", "http://host/bucket", "s3://bucket?key=hush", "s3://b?endpoint=http://me:hush@host"):
        with pytest.raises(SettingsError) as refusal:
            mx.Settings(refit_store=url)
        assert "hush" not in str(refusal.value)
    (trainer,) = trainers(1, refit_store=str(tmp_path))
    (tmp_path / "v1").write_text("in the way")
    trainer.publish(1, small(1))
    with pytest.raises(mx.RefitError, match=f"cannot write {tmp_path}/v1/run/ranks"):
        trainer.wait()


def test_a_store_of_format_1_opens(far, tmp_path):
    reader = far(shutil.copytree(ROOT / "tests/data/refit-store-v1", tmp_path / "store"), lambda name, tensor: tensor)
    reader.update(2)
    assert reader.holds({"weight": torch.arange(64.0).index_fill(0, torch.tensor([5]), -1)})
