"""Loads from other layouts, over the real registry and transports, with a small engine of our own."""

import contextlib
import ctypes
import dataclasses
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import modelexpress as mx
from modelexpress.engines.boundary import attempt
from modelexpress.identity.family import family_of
from modelexpress.load.family import reshard
from modelexpress.load.family.members import Members
from modelexpress.pull.progress import PullProgress
from modelexpress.serve.worker import Worker
from modelexpress.wire.peer_pb2 import PartsRequest
from tests.parts import toy
from tests.parts.toy import Place

TOTAL = 6
TENSORS = toy.checkpoint(TOTAL)
WHOLE = Place(tuple(range(TOTAL)), TOTAL)
EP2 = [Place((0, 1, 2), TOTAL, ep=2), Place((3, 4, 5), TOTAL, ep=2, rank=1)]
EP3 = [Place((rank, rank + 3), TOTAL, ep=3, rank=rank) for rank in range(3)]
TP2_EP = [dataclasses.replace(place, tp=2, tp_rank=place.rank) for place in EP2]
MOVING = [Place((0, 1, 2, 3), TOTAL, ep=2, can_move=True), Place((4, 5, 0, 1), TOTAL, ep=2, rank=1, can_move=True)]


@pytest.fixture
def rank(registry, stack):
    def rank(place, settings=None, **options):
        worker = Worker(mx.Settings(**{"transport": "tcp", **(settings or {})}))
        stack.callback(worker.close)
        return toy.Rank(place, worker, **options)

    return rank


@pytest.fixture
def serve(rank, monkeypatch):
    """A replica that has read storage."""

    def serve(places, tensors=TENSORS, **options):
        with monkeypatch.context() as patch:
            patch.setattr("modelexpress.load.family.steps.FromFamily.is_listed", lambda self: False)
            ranks = [rank(place, read=lambda: tensors, **options).load() for place in places]
        parts = [part for one in ranks for part in one.share.shard.parts.to_wire(PartsRequest()).parts]
        for one in ranks:
            one.share.shard.parts.learn(parts)
        return ranks

    return serve


@pytest.fixture
def folder(tmp_path):
    return toy.save(TENSORS, tmp_path / "checkpoint")


def is_right(target, tensors=TENSORS):
    return target.model.state() == toy.reference(tensors, target.place, target.kind)


def received(target):
    return sum(target.report.bytes_by_source.values())


def move(ranks, layer, experts):
    toy.rearrange(ranks, layer, experts, lambda rank, *change: rank.share.moving(*change))


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_a_target_of_another_ep_size_receives_its_shard_once(transport, serve, rank):
    serve(EP2, settings={"transport": transport})
    target = rank(EP3[1], {"transport": transport}).load()
    assert is_right(target) and (target.report.origin, target.report.transport) == ("peer", transport)
    assert received(target) == target.share.shard.weights.pieces.nbytes and len(target.report.bytes_by_source) == 2
    assert (target.builds, target.report.bytes_from_storage) == (1, 0)


def test_an_exact_match_comes_first(serve, rank):
    _, (exact,) = serve(EP2), serve([WHOLE])
    assert list(rank(WHOLE).load().report.bytes_by_source) == [exact.share.shard.worker_id]


@pytest.mark.slow
def test_parts_and_slices_are_passed_on_by_copies_that_never_saw_a_checkpoint(serve, rank):
    ranks = serve(EP2)
    for places in ([WHOLE], [WHOLE], TP2_EP, EP3):
        former, ranks = ranks, [rank(place).load() for place in places]
        for one in former:
            one.worker.close()
        assert all(map(is_right, ranks))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "nixl"])
@pytest.mark.parametrize("window", [1, 1 << 30])
@pytest.mark.parametrize(("source", "target"), [(TP2_EP, WHOLE), ([WHOLE], TP2_EP[1])])
def test_another_tp_is_resharded_from_peers(source, target, window, transport, serve, rank, monkeypatch):
    monkeypatch.setattr(reshard, "_WINDOW_BYTES", window)
    serve(source, settings={"transport": transport})
    loaded = rank(target, {"transport": transport}).load()
    assert is_right(loaded) and (loaded.report.origin, loaded.report.bytes_from_storage) == ("peer", 0)


def test_blocks_that_span_several_pieces_take_only_those_pieces(serve, rank):
    tensors, whole = toy.checkpoint(1, width=1024), Place((0,), 1, width=1024)
    serve([whole], tensors)
    target = rank(dataclasses.replace(whole, tp=4, tp_rank=2)).load()
    state, expected = target.model.state_dict(), toy.Model(target.place)
    expected.load_weights(tensors.items())
    expected.post_process()
    assert all(torch.equal(state[name], tensor) for name, tensor in expected.state_dict().items())
    assert received(target) < sum(tensor.nbytes for tensor in tensors.values())


class PacksRows(toy.Model):
    def post_process(self):
        super().post_process()
        for block in self.layers:
            block.row.data = block.row.flip(0)


def test_storage_is_read_only_for_what_post_processing_changed(serve, rank, tmp_path):
    """The file has nothing else, and the rest of those tensors is wrong."""
    serve([WHOLE], kind=PacksRows)
    rows = {name: tensor.clone() for name, tensor in TENSORS.items() if name.endswith(".row")}
    for tensor in rows.values():
        tensor[:, : toy.WIDTH // 2] = torch.nan
    target = rank(TP2_EP[1], folder=toy.save(rows, tmp_path / "rows"), kind=PacksRows).load()
    assert is_right(target) and target.report.origin == "storage" and received(target) > 0
    assert target.report.bytes_from_storage == sum(tensor.nbytes for tensor in rows.values()) // 2
    assert "no source has layers.0.row and 1 more tensor(s) as the checkpoint has it" in target.report.reason


def test_without_files_the_error_names_what_peers_lack(serve, rank):
    serve([WHOLE], kind=PacksRows)
    with pytest.raises(mx.LoadError, match=r"no other layout holds layers\.0 .* no source has layers\.0\.row"):
        rank(TP2_EP[1], kind=PacksRows).load()


def test_only_the_experts_of_a_missing_rank_are_read_from_storage(serve, rank, folder):
    serve(EP2[:1])
    target = rank(EP3[0], folder=folder).load()
    assert is_right(target) and target.report.bytes_from_storage == toy.LAYERS * 2 * toy.WIDTH**2 * 4


def test_an_outline_that_lacks_a_ranks_experts_is_completed_from_another_replica(serve, rank):
    """With vLLM's filter for weights, a rank is given only its own experts."""
    serve(EP2[:1], {name: t for name, t in TENSORS.items() if not re.search(r"experts\.[345]", name)})
    serve([WHOLE])
    for _ in range(6):  # The replica that is asked first is drawn at random.
        target = rank(EP3[0]).load()
        assert is_right(target)
        target.worker.close()


def test_a_source_that_dies_in_mid_pull_is_replaced_by_another_layout(serve, rank, monkeypatch):
    replicas, verify = [serve(EP2), serve(EP3)], PullProgress.verify

    def kill_first_upstream(progress, name, *rest):
        for replica in [r for r in replicas if len(replicas) == 2 and name in [x.share.shard.worker_id for x in r]]:
            replicas.remove(replica)
            for one in replica:
                one.model.layers[1].experts.fused.zero_()
        return verify(progress, name, *rest)

    monkeypatch.setattr(PullProgress, "verify", kill_first_upstream)
    monkeypatch.setattr("modelexpress.swarm.planner._MOST_IN_FLIGHT_AS_ONLY_READER", 0)
    assert is_right(rank(WHOLE).load()) and len(replicas) == 1


def test_targets_of_one_layout_form_a_swarm(serve, rank):
    serve(EP2)
    first = rank(WHOLE).load()
    first.share.stop_admitting()
    assert rank(WHOLE).load().share.shard.swarm == first.share.shard.swarm


# Each of these holds different values on two ranks, in tensors of one shape, and the engine says nothing about it.
class ExpertsOfItsOwn(toy.Model):
    def __init__(self, place):
        super().__init__(place)
        self.layers[0].mine = toy.parameter(toy.WIDTH, toy.WIDTH)

    def load(self, name, tensor):
        super().load(name, tensor)
        if name == f"layers.0.experts.{self.place.experts[-1]}.up.weight":
            self.keep(tensor)

    def keep(self, tensor):
        self.layers[0].mine.copy_(tensor)


class ConvertsFirst(ExpertsOfItsOwn):
    def load(self, name, tensor):
        toy.Model.load(self, name, tensor)
        if name == "layers.0.column":
            self.keep(tensor.double().repeat(3, 1).roll(1, 0)[self.place.experts[-1] :][: toy.WIDTH])


class LoadsOnAPool(ExpertsOfItsOwn):
    def keep(self, tensor):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(super().keep, tensor).result()


class LoadsUnseen(ExpertsOfItsOwn):
    def keep(self, tensor):
        ctypes.memmove(self.layers[0].mine.data_ptr(), tensor.data_ptr(), tensor.nbytes)


class AssignsData(ExpertsOfItsOwn):
    def keep(self, tensor):
        self.layers[0].mine.data = tensor


class GoesThroughPython(ExpertsOfItsOwn):
    def keep(self, tensor):
        super().keep(torch.tensor(tensor.tolist()))


class FillsWithANumber(ExpertsOfItsOwn):
    def keep(self, tensor):
        self.layers[0].mine.fill_(tensor[0, 0].item())


class ScalesByAllExperts(toy.Model):
    def post_process(self):
        super().post_process()
        self.layers[0].experts.scale = self.layers[0].experts.fused.max()


class FoldsOneScaleIntoAllExperts(toy.Model):
    def post_process(self):
        super().post_process()
        self.layers[0].experts.fused.data /= self.layers[0].experts.fused.abs().max()


class KeepsAScaleThatCameThroughPython(toy.Model):
    def post_process(self):
        super().post_process()
        self.layers[0].experts.scale = torch.tensor([self.layers[0].experts.fused[0, 0, 0].item()])


class KeepsWhatAnUnseenKernelWrote(toy.Model):
    def post_process(self):
        super().post_process()
        experts = self.layers[0].experts
        experts.first = torch.empty(4)
        ctypes.memmove(experts.first.data_ptr(), experts.fused.data_ptr(), 16)


class PacksByItsBackEnd(toy.Model):
    def __init__(self, place):
        super().__init__(place)
        self.layers[0].experts.backend = "flipped" if place.ep == 2 else "plain"

    def post_process(self):
        super().post_process()
        if (experts := self.layers[0].experts).backend == "flipped":
            experts.fused.data = experts.fused.flip(1)


class OnOtherHardware(toy.Model):
    def post_process(self):
        super().post_process()
        for block in self.layers:
            block.experts.fused.data = block.experts.fused.flip(1).double()


def test_a_search_asks_one_replica_for_each_kind_of_hardware(serve, rank):
    for kind in (toy.Model, toy.Model, OnOtherHardware):
        serve([WHOLE], kind=kind)
    asked = Members(rank(EP3[0]).worker, family_of(toy.identity_of(WHOLE))).suppliers(lambda found: False)
    assert len(asked) == len({frozenset(supplier.signatures) for supplier in asked}) == 2


class ScalesEachExpertByItself(toy.Model):
    def post_process(self):
        for row in self.layers[0].experts.fused:
            row /= row.abs().max()
        super().post_process()
        self.layers[1].experts.fused.data /= self.layers[1].experts.fused.amax(dim=(1, 2), keepdim=True)


class KeepsAFloatOfAllExperts(toy.Model):
    def post_process(self):
        super().post_process()
        self.layers[0].experts.scale = self.layers[0].experts.fused.max().item()


class DerivesAcrossLayers(toy.Model):
    def post_process(self):
        super().post_process()
        self.layers[1].mean = self.layers[0].experts.fused.mean(0)


class KeepsAFloatOutsideLayers(toy.Model):
    def post_process(self):
        super().post_process()
        self.largest = self.layers[0].experts.fused.max().item()


class KeepsAFloatBesideExperts(toy.Model):
    def post_process(self):
        super().post_process()
        self.layers[0].largest = self.layers[0].experts.fused.sum().item()


class KeepsAScaleOnTheHost(toy.Model):
    def post_process(self):
        super().post_process()
        self.layers[0].scale = torch.tensor(self.layers[0].norm[0].item() * 2)


class HasAConstantOfItsRank(toy.Model):
    def __init__(self, place):
        super().__init__(place)
        self.layers[0].register_buffer("last", torch.tensor([place.experts[-1]] * 2))


class MakesAConstantOfItsRank(toy.Model):
    def post_process(self):
        super().post_process()
        self.layers[0].last = torch.tensor([self.place.experts[-1]] * 2)


@pytest.mark.parametrize(
    "kind",
    [
        *(ExpertsOfItsOwn, ConvertsFirst, LoadsOnAPool, LoadsUnseen, AssignsData, GoesThroughPython, FillsWithANumber),
        *(ScalesByAllExperts, KeepsAFloatOfAllExperts, DerivesAcrossLayers, KeepsAFloatOutsideLayers),
        *(FoldsOneScaleIntoAllExperts, KeepsAScaleThatCameThroughPython, KeepsWhatAnUnseenKernelWrote),
        PacksByItsBackEnd,
        *(KeepsAFloatBesideExperts, HasAConstantOfItsRank, MakesAConstantOfItsRank),
    ],
)
@pytest.mark.slow
def test_state_that_differs_between_layouts_is_never_taken_from_another(kind, serve, rank, folder):
    serve(EP2, kind=kind)
    assert is_right(rank(EP3[1], folder=folder, kind=kind).load())


@pytest.mark.parametrize("kind", [ExpertsOfItsOwn, LoadsOnAPool, AssignsData, FillsWithANumber, KeepsAScaleOnTheHost])
@pytest.mark.slow
def test_such_state_is_taken_from_a_rank_that_made_it_from_the_same(kind, serve, rank):
    serve(EP2, kind=kind)
    assert is_right(rank(EP3[2], kind=kind).load())


class CutsTheHeadLate(toy.Model):
    """Every rank loads the same, so only its post-processing tells them apart."""

    def __init__(self, place):
        super().__init__(place)
        self.out.head = toy.parameter(2 * place.width, place.width)

    def load(self, name, tensor):
        self.out.head.copy_(tensor) if name == "head" else super().load(name, tensor)

    def post_process(self):
        super().post_process()
        self.out.head.data = self.out.head.chunk(self.place.tp)[self.place.tp_rank].clone()


class ScalesTheHeadByTp(CutsTheHeadLate):
    def post_process(self):
        toy.Model.post_process(self)
        self.out.head.data /= self.place.tp


@pytest.mark.parametrize(("kind", "source"), [(CutsTheHeadLate, TP2_EP[0]), (ScalesTheHeadByTp, WHOLE)])
def test_what_post_processing_divides_by_tp_is_not_taken_from_another_split(kind, source, serve, rank, folder):
    serve([source], kind=kind)
    assert is_right(rank(dataclasses.replace(WHOLE, tp=2, tp_rank=1, rank=1), folder=folder, kind=kind).load())


def test_a_rank_with_one_expert_does_not_take_it_scaled_beside_others(serve, rank, folder):
    serve(EP2, kind=FoldsOneScaleIntoAllExperts)
    assert is_right(rank(Place((1,), TOTAL, ep=6, rank=1), folder=folder, kind=FoldsOneScaleIntoAllExperts).load())


def test_a_reduction_within_each_expert_leaves_it_free_to_move(serve, rank):
    serve(EP2, kind=ScalesEachExpertByItself)
    assert is_right(rank(EP3[1], kind=ScalesEachExpertByItself).load())


def test_a_rank_that_lacks_nothing_still_gives_real_values_to_a_collective(serve, rank, stack):
    """Another rank of its replica is resharding, and will keep the result."""
    given = []

    class Reduces(toy.Model):
        def post_process(self):
            super().post_process()
            torch.distributed.all_reduce(norm := self.layers[0].norm.clone())
            given.append(norm.tolist())

    class BesideARankThatLacks(toy.Rank):
        def vote(self, ballot):
            return ballot._replace(text="yes") if given and self.builds and not ballot.text else ballot

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    stack.callback(torch.distributed.destroy_process_group)
    serve(EP2, kind=Reduces)
    target = BesideARankThatLacks(WHOLE, rank(WHOLE).worker, kind=Reduces).load()
    assert target.builds == 2 and given[-1] == TENSORS["layers.0.norm"].tolist()


@pytest.mark.parametrize(
    "step", ["modelexpress.parts.reading.storage_digests", "modelexpress.engines.load.family.describe"]
)
def test_a_failure_to_describe_the_parts_costs_neither_the_load_nor_exact_matches(step, rank, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(step, fail)
    source = rank(WHOLE, read=lambda: TENSORS)
    source.attempt = attempt
    assert is_right(source.load()) and is_right(rank(WHOLE).load())


def test_a_source_that_cannot_say_what_a_move_left_withdraws(serve):
    (source,) = serve([WHOLE])
    with source.share.moving("layers.0", [1, 0]):
        assert source.share.is_withdrawn


class ConvertsInPlaceUnseen(toy.Model):
    def load_weights(self, weights):
        super().load_weights(weights)
        self.layers[0].row.numpy()[:] *= 2


def test_a_tensor_that_an_unseen_kernel_converted_is_not_taken_for_the_checkpoints(serve, rank, folder):
    serve([WHOLE], kind=ConvertsInPlaceUnseen)
    target = rank(TP2_EP[0], folder=folder, kind=ConvertsInPlaceUnseen).load()
    assert is_right(target) and "layers.0.row" in target.report.reason


def test_a_target_of_the_sources_own_layout_gets_its_first_experts_after_a_move(serve, rank):
    sources = serve(MOVING)
    move(sources, 1, [(5, 5, 3, 0), (1, 2, 4, 3)])
    target = rank(MOVING[0]).load()
    assert is_right(target) and len(target.report.bytes_by_source) == 2
    assert not any(source.share.shard.changed() for source in sources)


@pytest.mark.slow
def test_a_move_that_we_are_not_told_of_gives_no_wrong_expert(serve, rank):
    toy.rearrange(serve(MOVING), 1, [(5, 5, 3, 0), (1, 2, 4, 3)])
    with pytest.raises(mx.LoadError):
        rank(WHOLE, {"stall_timeout": 0.3}).load()


def test_a_move_waits_for_no_reader(serve, rank, monkeypatch):
    sources, verify, moved = serve(MOVING), PullProgress.verify, threading.Lock()

    def move_while_the_reader_stands_still(*arguments):
        if moved.acquire(blocking=False):
            move(sources, 0, [(5, 4, 3, 2), (1, 0, 3, 2)])
            move(sources, 1, [(5, 4, 3, 2), (1, 0, 3, 2)])
        return verify(*arguments)

    monkeypatch.setattr(PullProgress, "verify", move_while_the_reader_stands_still)
    assert is_right(rank(WHOLE).load()) and moved.locked()


@pytest.mark.slow
def test_pulls_end_while_experts_keep_moving(serve, rank):
    sources, done, rng = serve(MOVING), threading.Event(), random.Random(0)
    started = time.monotonic()

    def keep_moving():
        # The moves slow down as a load drags on, since on a busy host they could outrun every try at a pull.
        while not done.wait(0.02 + (time.monotonic() - started) / 4):
            experts = rng.sample([*range(TOTAL), *rng.sample(range(TOTAL), 2)], 8)
            move(sources, rng.randrange(toy.LAYERS), [experts[:4], experts[4:]])

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        moving = pool.submit(keep_moving)
        stack.callback(done.set)
        for place in [WHOLE, *EP3, *TP2_EP, *MOVING]:
            started = time.monotonic()
            target = rank(place).load()
            assert is_right(target)
            target.worker.close()
    moving.result()
