"""Versions, relays, deltas and failures, with no engine."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import modelexpress as mx
from modelexpress.engines.refit.plan import Plan
from modelexpress.errors import SettingsError, SourceError
from modelexpress.pull.progress import PullProgress
from modelexpress.refit import delta, packing
from modelexpress.refit.names import Publication
from modelexpress.refit.receiver.latest import resolve
from modelexpress.refit.run.run import Run
from modelexpress.refit.trainer.service import TrainerService
from modelexpress.wire import refit_pb2
from tests.refit.parties import Rollout, TrainerRank, moe, rows_of
from tests.support.hooks import changed
from tests.support.processes import RemoteError, finish_all, wait_until

pytestmark = pytest.mark.refit

QUICK = {"stall_timeout": 1}


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
@pytest.mark.slow
def test_a_rank_pulls_its_own_slices_and_a_b_a_gives_a(transport, registry, spawn):
    group = [spawn(TrainerRank, rank, 3, transport=transport) for rank in range(3)]
    reader = spawn(Rollout, settings={"transport": transport}, tp=(1, 2), ep=(1, 4))
    for version, seed in [("a", 1), ("b", 2), ("a", 1)]:
        finish_all([rank.begin("publish", version, seed) for rank in group])
        pulled = reader.update(version)
        assert reader.holds_seed(seed)
        assert pulled.bytes_by_source.total() == pytest.approx(reader.run(model_bytes), abs=100)


def model_bytes(reader):
    return sum(tensor.nbytes for tensor in reader.model.values())


def hold_trainers_until_a_relay_has_sent(monkeypatch):
    """For a manifest that an earlier pull has had. Otherwise the trainer could send it all before a relay connects."""
    first_pulls, next_batch = {}, PullProgress.next_batch

    def held(progress, name):
        is_from_trainer = progress._joined[name] is not None
        if first_pulls.setdefault(progress._manifest.id, progress) is not progress and is_from_trainer:
            wait_until(lambda: progress.nbytes > 0)
        return next_batch(progress, name)

    monkeypatch.setattr(PullProgress, "next_batch", held)


@pytest.mark.slow
def test_ranks_with_other_experts_relay_what_they_have_in_common(trainers, rollout, monkeypatch):
    weights = moe(1, hidden=512)
    hold_trainers_until_a_relay_has_sent(monkeypatch)
    trainers(2).publish(1, weights)
    first, other_experts, twin = rollout(ep=(0, 4)), rollout(ep=(1, 4)), rollout(ep=(0, 4))
    relayed = []
    for reader in (first, other_experts, twin):
        sources = reader.update(1).bytes_by_source
        relayed.append(sum(size for source, size in sources.items() if not source.startswith("trainer")))
        assert reader.holds(weights)
    common = sum(tensor.nbytes for name, tensor in weights.items() if "experts" not in name)
    assert relayed[0] == 0 < relayed[1] <= common and relayed[2] > 0


@pytest.mark.slow
def test_more_trainer_ranks_than_a_pull_has_upstreams(trainers, rollout):
    trainers(13, transport="tcp").publish(1, moe(1, hidden=64))
    reader = rollout(tp=(0, 2))
    assert len(reader.update(1).bytes_by_source) == 13 and reader.holds_seed(1, hidden=64)


def test_weights_may_change_once_publish_returns(trainers, rollout):
    weights, reader = moe(1), rollout()
    trainers(2).publish(1, weights)
    for tensor in weights.values():
        tensor.zero_()
    reader.update(1)
    assert reader.holds_seed(1)


@pytest.mark.slow
def test_the_next_version_waits_for_a_pull_that_is_under_way(trainers, rollout, pool, monkeypatch):
    waiting, wait = [], TrainerService.WaitForReaders
    monkeypatch.setattr(TrainerService, "WaitForReaders", lambda *call: waiting.append(call) or wait(*call))
    group, reader = trainers(2), rollout()
    group.publish(1, moe(1))
    with reader.receiver.run.hold_version("1"):
        later = [pool.submit(trainer.publish, 2, rows_of(moe(2), trainer.rank, 2)) for trainer in group]
        wait_until(lambda: len(waiting) == 2)
        reader.update(1)
        assert reader.holds_seed(1) and not any(job.done() for job in later)
    reader.update(2)
    assert reader.holds_seed(2)


def test_a_version_is_invisible_until_its_last_rank_has_published(trainers, rollout, pool, monkeypatch):
    (first, second), reader = trainers(2), rollout()
    looks, ask = [], reader.receiver.run._ask_ranks
    monkeypatch.setattr(reader.receiver.run, "_ask_ranks", lambda: looks.append(1) or ask())
    first.publish(1, rows_of(moe(1), 0, 2))
    update = pool.submit(reader.update, 1)
    wait_until(lambda: len(looks) > 5 or update.done())
    assert not update.done()
    second.publish(1, rows_of(moe(1), 1, 2))
    update.result(60)
    assert reader.holds_seed(1)


def test_a_version_that_nobody_is_publishing_is_not_waited_for(trainers, rollout):
    trainers(2).publish(1, moe(1, hidden=16))
    (reader := rollout()).update(1)
    with (
        changed(reader.worker.settings, **QUICK),
        pytest.raises(mx.RefitError, match="version 7 of run is not available: trainer rank 0-1 holds 1"),
    ):
        reader.update(7)


def test_two_publications_under_one_name_are_never_mixed(trainers, rollout):
    group = trainers(2)
    group.publish(1, moe(1))
    group[0].publish(1, rows_of(moe(2), 0, 2))
    with pytest.raises(mx.RefitError, match="not published it equally often"):
        rollout(settings={"transfer_timeout": 0.3}).update(1)


@pytest.mark.slow
def test_a_retry_on_one_rank_is_not_mixed_with_the_others_first_try(trainers, rollout):
    group, reader = trainers(2), rollout(settings={"transfer_timeout": 2})
    group[0].publish(1, rows_of(moe(1), 0, 2))
    with pytest.raises(mx.RefitError, match="must pair names with tensors"):
        group[1].publish(1, {"w": None})
    group[1].publish(1, rows_of(moe(2), 1, 2))
    with pytest.raises(mx.RefitError, match="not published it equally often"):
        reader.receiver.run.find("1")
    group[0].publish(1, rows_of(moe(2), 0, 2))
    assert reader.receiver.run.find("1").publication.version == "1"


@pytest.mark.slow
@pytest.mark.parametrize("restarted", [[0], [1], [3], [0, 1], [0, 3]])
@pytest.mark.parametrize("first_to_start", [0, 3])
def test_ranks_that_restart_alone_may_reuse_a_name_only_for_the_same_bytes(restarted, first_to_start, rollout, stack):
    group = {}

    def start(ranks, seed):
        for rank in set(ranks) & group.keys():
            group[rank].close()
        for rank in ranks:
            group[rank] = stack.enter_context(mx.Trainer("run", rank, 4, mx.Settings(transport="tcp")))
            group[rank].publish(1, rows_of(moe(seed, hidden=16), rank, 4))

    start(sorted(range(4), reverse=bool(first_to_start)), 1)
    start(restarted, 2)
    with pytest.raises(mx.RefitError, match=f"trainer rank {restarted[0]}.* reused the name for other bytes"):
        rollout().update(1)
    for ranks, seed in [(restarted, 1), (range(4), 3)]:
        start(ranks, seed)
        (reader := rollout()).update(1)
        assert reader.holds_seed(seed, hidden=16)


ONES = torch.ones(4, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda tensor, rank: tensor, "w differs between trainer ranks 0 and 1"),
        (lambda tensor, rank: mx.Slice(tensor, (0, 0), (4, 2)), r"w\[0:4, 0:2\] differs between trainer ranks"),
        (lambda tensor, rank: mx.Slice(tensor[rank : rank + 3], (rank, 0), (4, 2)), r"w\[1:3, 0:2\] differs"),
    ],
    ids=["plain", "the same slice", "overlapping slices"],
)
def test_ranks_that_are_given_the_same_block_must_agree_on_it(given, message, trainers, rollout):
    group, reader, other = trainers(2, transport="tcp"), rollout(lambda name, tensor: tensor), ONES.clone()
    other[2, 1] = 2
    for trainer, tensor in zip(group, (ONES, other), strict=True):
        trainer.publish(1, {"w": given(tensor, trainer.rank)})
    for attempt in (group[0].wait, lambda: reader.update(1)):
        with pytest.raises(mx.RefitError, match=message):
            attempt()
    for trainer, tensor in zip(group, (other.t().contiguous().t(), other), strict=True):
        trainer.publish(2, {"w": given(tensor, trainer.rank)})
    reader.update(2)
    assert reader.holds({"w": other})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"w": mx.Slice(ONES[:1], (3, 0), (4, 2))}, r"no trainer rank has published w\[2:3, 0:2\]"),
        ({}, r"no trainer rank has published w\[2:4, 0:2\]"),
        ({"w": mx.Slice(ONES[2:].half(), (2, 0), (4, 2))}, r"w is torch.float16\[4, 2\] on trainer rank 1"),
        ({"w": mx.Slice(ONES[2:], (2, 0), (4, 2)), "v": ONES}, "rank 1 was given other whole tensors"),
    ],
)
def test_shards_that_do_not_make_a_checkpoint_are_not_a_version(second, message, trainers, rollout):
    group = trainers(2, transport="tcp")
    group[0].publish(1, {"w": mx.Slice(ONES[:2], (0, 0), (4, 2))})
    group[1].publish(1, second)
    for attempt in (group[0].wait, lambda: rollout().update(1)):
        with pytest.raises(mx.RefitError, match=message):
            attempt()


def test_bad_input_is_named_and_keeps_the_last_version(trainers, rollout):
    (trainer,) = trainers(1)
    trainer.publish(1, moe(1))
    for version, weights, message in [
        ("a b", {}, "version must be a number, or"),
        (2, 1.5, "must be a state dict"),
        (2, {"w": [1.0]}, "not 'w' with <class 'list'>"),
        (2, {"w": ONES.to("meta")}, "w is not a dense tensor"),
        (2, {"w": mx.Slice(ONES, (1, 0), (4, 2))}, r"w\[1:5, 0:2\] does not lie within"),
        (2, {"w": mx.Slice(ONES, (0,), (4, 2))}, "an offset and a shape of 2 whole numbers"),
    ]:
        with pytest.raises(mx.ModelExpressError, match=message):
            trainer.publish(version, weights)
    reader = rollout()
    reader.update(1)
    assert reader.holds_seed(1)
    with pytest.raises(SettingsError, match="both a rank and a greater world_size"):
        mx.Trainer("run", rank=2, world_size=2)


@pytest.mark.slow
def test_two_trainers_of_one_name_are_refused_and_a_restarted_one_is_followed(trainers, rollout):
    (old,), reader = trainers(1), rollout(settings=QUICK)
    old.publish(1, moe(1))
    reader.update(1)
    before, new = reader.receiver.held, trainers(2)
    new.publish(1, moe(2))
    with pytest.raises(mx.RefitError, match="two trainers are using"):
        rollout(settings=QUICK).update(1)
    old.close()
    reader.update(1)
    assert reader.holds_seed(2) and reader.plans == 1 and reader.receiver.held.revision != before.revision


@pytest.mark.slow
def test_a_run_goes_on_without_the_registry(trainers, rollout, registry):
    group, reader = trainers(2), rollout()
    group.publish(1, moe(1))
    for step in (*(trainer.wait for trainer in group), lambda: reader.update(1)):
        step()
    registry.kill()
    group.publish(2, moe(2))
    reader.update(2)
    assert reader.holds_seed(2)


def die_halfway(rank):
    def weights():
        yield next(rows_of(moe(2), 1, 2))
        os.kill(os.getpid(), signal.SIGKILL)

    rank.trainer.publish(2, weights())


@pytest.mark.slow
def test_a_trainer_rank_killed_while_publishing(rollout, spawn):
    group, reader = [spawn(TrainerRank, rank, 2, **QUICK) for rank in range(2)], rollout(settings=QUICK)
    finish_all([rank.begin("publish", 1, 1) for rank in group])
    reader.update(1)
    group[0].publish(2, 2)
    group[1].begin("run", die_halfway).process.join()
    with pytest.raises(mx.RefitError, match="version 2 of run is not available: trainer rank 1 is missing"):
        reader.update(2)
    with pytest.raises(RemoteError, match="trainer rank 1 is missing"):
        group[0].wait()
    assert reader.holds_seed(1)
    spawn(TrainerRank, 1, 2).publish(2, 2)
    reader.update(2)
    assert reader.holds_seed(2)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_trainer_rank_lost_during_the_pull(fate, rollout, spawn, pool):
    group = [spawn(TrainerRank, 0, 2), spawn(TrainerRank, 1, 2, max_upload_rate="2MB/s", transport="tcp")]
    finish_all([rank.begin("publish", 1, 1) for rank in group])
    reader = rollout(settings=QUICK)
    update = pool.submit(reader.update, 1)
    wait_until(lambda: group[1].run(leases))
    group[1].signal(fate)
    with pytest.raises(mx.RefitError, match="cannot pull version 1 of run: trainer rank 1"):
        update.result(15)
    assert not any(tensor.any() for tensor in reader.model.values())
    with pytest.raises(mx.RefitError, match="no version has been pulled"), reader.receiver.tensors():
        pass


def leases(rank):
    from modelexpress.serve import metrics

    return metrics.LEASES._value.get()


def begin_pulling(reader):
    reader.hold = reader.receiver.run.hold_version("1", "rank 5")
    reader.hold.__enter__()


def test_the_trainer_hears_of_a_reader_that_fails_or_dies(trainers, rollout, spawn):
    group, dying = trainers(2), spawn(Rollout)
    group.publish(1, moe(1))
    with pytest.raises(mx.RefitError, match="reads no tensor"):
        rollout(lambda name, tensor: None).update(1)
    dying.run(begin_pulling)
    dying.kill()
    for trainer in (group[1], group[0]):
        with pytest.raises(mx.RefitError, match=r"every rank: a rank on .* reads no tensor.*; rank 5 on .* went away"):
            trainer.wait()
        trainer.wait()


@pytest.mark.slow
def test_a_delta_on_fused_experts_and_a_full_sync_after_a_lost_one(trainers, rollout):
    group, steady, gappy = trainers(2), rollout(ep=(1, 2), tp=(0, 2)), rollout(ep=(1, 2), tp=(0, 2))
    as_deltas = {steady: [], gappy: []}
    for version in range(1, 6):
        weights = moe(version, changed=0.01)
        group.publish(version, weights, base=version - 1)
        for reader in [steady] if version == 3 else [steady, gappy]:
            pulled = reader.update(version)
            assert reader.holds(weights)
            received = pulled.bytes_by_source.total()
            assert received == pulled.shard_bytes or received == pulled.delta_bytes < 0.05 * pulled.shard_bytes
            as_deltas[reader].append(bool(pulled.delta_bytes))
    assert as_deltas == {steady: [False, True, True, True, True], gappy: [False, True, False, True]}


def spoil_the_base(reader, monkeypatch):
    for blocks in reader.receiver._blocks.by_name.values():
        blocks[0][1].view(torch.int16).bitwise_not_()


def spoil_the_delta(reader, monkeypatch):
    encode = delta.encode
    monkeypatch.setattr(delta, "encode", lambda old, new: encode(old, new.roll(2) if len(new) < 4096 else old))


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [spoil_the_base, spoil_the_delta])
def test_a_delta_is_verified_after_it_is_applied(spoil, trainers, rollout, monkeypatch):
    group, reader = trainers(2), rollout()
    group.publish(1, moe(1))
    reader.update(1)
    spoil(reader, monkeypatch)
    group.publish(2, moe(2, changed=0.02), base=1)
    pulled = reader.update(2)
    assert reader.holds_seed(2, changed=0.02) and 0 < pulled.delta_bytes < pulled.bytes_by_source.total()


def test_another_base_or_a_dense_change_means_no_delta(trainers, rollout):
    group, reader = trainers(1), rollout()
    for version, base, weights in [(1, None, moe(1)), (2, 0, moe(2, changed=0.02)), (3, 2, moe(3))]:
        group.publish(version, weights, base=base)
        pulled = reader.update(version)
        assert reader.holds(weights) and pulled.bytes_by_source.total() == pulled.shard_bytes


def resources(party):
    gc.collect()
    with open("/proc/self/maps") as maps:
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), len(maps.readlines())


@pytest.mark.slow
def test_100_versions_leave_no_sockets_threads_or_mappings(registry, spawn):
    trainer, reader = spawn(TrainerRank, 0, 1), spawn(Rollout, keep_experts)
    for version in range(1, 101):
        trainer.publish(version, version, changed=0.02, hidden=16, base=version - 1)
        reader.update(version)
        if version == 10:
            before = [party.run(resources) for party in (trainer, reader)]
    assert reader.holds_seed(100, changed=0.02, hidden=16)
    for party, counts in zip((trainer, reader), before, strict=True):
        assert all(now - then < 80 for now, then in zip(party.run(resources), counts, strict=True))


def keep_experts(name, tensor):
    return tensor if "experts" in name else None


@pytest.mark.slow
def test_a_trainer_needs_the_token_and_refuses_orders_beyond_its_means(start_registry, monkeypatch, stack):
    monkeypatch.setenv("MX_SERVER_ADDRESS", start_registry().address)
    trainer = stack.enter_context(mx.Trainer("run", settings=mx.Settings(auth_token="secret")))
    trainer.publish(1, {"w": torch.ones(1 << 20)})
    stranger, member = (Rollout(settings={**QUICK, "auth_token": token}) for token in ("", "secret"))
    stack.callback(stranger.close)
    stack.callback(member.close)
    with pytest.raises(mx.RefitError, match="the token is missing or wrong"):
        stranger.update(1)
    version = Run("run", member.worker).find("1")
    for cuts, message in [
        ([(1, (range(4),))], "does not hold"),
        ([(0, (range(1 << 21),))], "does not hold"),
        ([(0, (range(1 << 20),))] * 100, "at most 8 rollout layouts"),
    ]:
        wire = packing.cuts_to_wire(cuts)
        with pytest.raises(SourceError, match=message):
            version.clients[0].order(
                version.publish_ids[0], [refit_pb2.OrderRequest.Item(key=packing.digest(wire), cuts=wire)]
            )


def test_a_replica_that_cannot_join_is_told_which_setting_differs(registry, rollout, new_peer):
    served = mx.SourceIdentity(model_name="m", revision=Publication("run", "3", 1, "ab").revision, dtype="float16")
    new_peer().share(served, 0, {"w": torch.ones(4)})
    worker = rollout(settings=QUICK).worker
    assert resolve("run", mx.SourceIdentity(model_name="m", dtype="float16"), worker).version == "3"
    with pytest.raises(mx.RefitError, match=r"other settings \(dtype \(bfloat16 here, float16 there\)\)"):
        resolve("run", mx.SourceIdentity(model_name="m", dtype="bfloat16"), worker)


def test_tensors_that_a_draft_has_tied_must_be_equal_too(trainers, rollout):
    trainers(1).publish(1, {"a": torch.ones(4), "b": torch.ones(4), "c": torch.zeros(4)})
    (reader := rollout(lambda name, tensor: tensor)).pull(1)
    Plan([], [], drafts={0: Plan([], [["a", "b"]])}).check(reader.receiver)
    with pytest.raises(mx.RefitError, match="a and c differ"):
        Plan([], [], drafts={0: Plan([], [["a", "c"]])}).check(reader.receiver)
