"""Any trainer layout, to any rollout layout."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import modelexpress as mx
from modelexpress.parts import boxes
from modelexpress.refit import delta
from modelexpress.refit.receiver.blocks import Blocks
from modelexpress.refit.receiver.deferred import Replay, Trace, rows_at_hand
from modelexpress.refit.run.catalog import Form
from tests.refit.parties import Rollout, moe
from tests.support.processes import finish_all

pytestmark = pytest.mark.refit

SHAPES = st.lists(st.integers(0, 6), max_size=3).map(tuple)
DTYPES = st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.bool])


def numbered(shape, dtype=torch.int64, start=0):
    values = torch.arange(start, start + torch.Size(shape).numel()).view(shape)
    return values % 3 == 0 if dtype == torch.bool else values.to(dtype)


@st.composite
def box_in(draw, shape):
    return tuple(range(*sorted(draw(st.tuples(st.integers(0, n), st.integers(0, n))))) for n in shape)


@st.composite
def grid_of(draw, shape):
    """Blocks that cover the shape. Equal cuts make empty ones."""
    sides = [[0, *sorted(draw(st.lists(st.integers(0, n), max_size=2))), n] for n in shape]
    return list(itertools.product(*([range(*ends) for ends in itertools.pairwise(cuts)] for cuts in sides)))


def index(box):
    return tuple(slice(side.start, side.stop) for side in box)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), forms=st.lists(st.tuples(SHAPES, DTYPES), max_size=4), world_size=st.integers(1, 3))
@pytest.mark.slow
def test_random_layouts_with_uneven_and_empty_shards(data, forms, world_size, registry):
    forms = {f"t{n}": form for n, form in enumerate([((5, 3), torch.float32), *forms])}
    ranks = st.integers(0, world_size - 1)
    # None stands for a whole tensor that every rank is given.
    owners = {
        name: None if data.draw(st.booleans()) else {box: data.draw(ranks) for box in data.draw(grid_of(shape))}
        for name, (shape, _) in forms.items()
    }
    wanted = {name: data.draw(box_in(shape)) for name, (shape, _) in forms.items()} | {"t0": (range(1, 4), range(2))}

    def given_to(rank, weights):
        for name, tensor in weights.items():
            if owners[name] is None:
                yield name, tensor
            for box in [box for box, owner in (owners[name] or {}).items() if owner == rank]:
                yield name, mx.Slice(tensor[index(box)], [side.start for side in box], tensor.shape)

    with contextlib.ExitStack() as ending:
        tcp = mx.Settings(transport="tcp")
        group = [ending.enter_context(mx.Trainer("run", rank, world_size, tcp)) for rank in range(world_size)]
        reader = Rollout(lambda name, tensor: tensor[index(wanted[name])], settings={"transport": "tcp"})
        ending.callback(reader.close)
        for version in (1, 2):
            weights = {name: numbered(*form, start=version) for name, form in forms.items()}
            for trainer in group:
                trainer.publish(version, given_to(trainer.rank, weights), base=version - 1)
            pulled = reader.update(version)
            assert reader.holds(weights) and reader.plans == 1
            needed = sum(tensor.nbytes for tensor in reader.model.values())
            assert pulled.bytes_by_source.total() <= pulled.shard_bytes <= needed + 15 * 27 * len(forms)


@given(data=st.data(), shape=SHAPES)
def test_a_union_covers_each_element_once(data, shape):
    given_boxes = data.draw(st.lists(box_in(shape), max_size=6))
    expected, counts = torch.zeros(shape, dtype=torch.int64), torch.zeros(shape, dtype=torch.int64)
    for box in given_boxes:
        expected[index(box)] = 1
    for box in boxes.union(given_boxes):
        counts[index(box)] += 1
    assert torch.equal(counts, expected)


def edit_in_place(tensor):
    tensor[1].add_(1)
    return tensor[:2]


# With the number of the 4 x 6 x 8 elements that each should make us pull.
LOADERS = {
    "expert": (lambda t: t.unbind()[2], 48),
    "columns": (lambda t: t.narrow(2, 4, 4), 96),
    "gate of one expert": (lambda t: t.chunk(2, dim=1)[0][3].narrow(0, 1, 2), 16),
    "transposed": (lambda t: t.transpose(-1, -2)[1, :2].contiguous(), 12),
    "heads": (lambda t: t.view(4, 3, 2, 8)[:, 1].reshape(-1, 4), 64),
    "flattened": (lambda t: t.reshape(-1)[40:60], 96),
    "interleaved": (lambda t: t[0, :, ::2], 42),
    "joined": (lambda t: torch.cat([t[0], t[3] * 2]), 96),
    "converted": (lambda t: t[1].to(torch.float32).t()[:2], 48),
    "reinterpreted": (lambda t: t[1].view(torch.uint8)[:1], 48),
    "number": (lambda t: torch.tensor(t[1, 2, 3].item() + t[0, 0].tolist()[1]), 9),
    "broadcast": (lambda t: t[0, 0].expand(3, 8), 8),
    "edited": (edit_in_place, 192),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gets_what_it_would_from_the_whole_tensor(name, mode):
    (loader, elements), whole = LOADERS[name], numbered((4, 6, 8))
    forms, expected = {"w": Form(whole.dtype, whole.shape)}, loader(whole.clone())
    trace, parameter = Trace(forms), torch.zeros_like(expected)
    with mode():
        parameter.copy_(loader(trace.tensors[0][1]))
    needed = trace.needs()["w"]
    assert sum(map(boxes.volume, needed)) == elements and (name == "number" or not parameter.any())

    replay = Replay(forms, Blocks(("w", box, whole[index(box)]) for box in needed), forms)
    with mode():
        parameter.copy_(loader(replay.tensors[0][1]))
    assert torch.equal(parameter, expected) and torch.equal(whole, numbered((4, 6, 8)))


def test_an_install_names_only_the_experts_that_were_pulled():
    forms, halves = {"w": Form(torch.int64, (8, 2))}, [(range(2, 4), range(2)), (range(6, 7), range(1))]
    replay = Replay(forms, Blocks(("w", box, numbered((8, 2))[index(box)]) for box in halves), forms)
    assert rows_at_hand(replay.tensors[0][1]) == [2, 3, 6]
    assert list(rows_at_hand(Trace(forms).tensors[0][1])) == list(rows_at_hand(numbered((8, 2)))) == list(range(8))


def test_reading_what_was_not_pulled_or_after_the_update_is_an_error():
    replay = Replay({"w": Form(torch.int64, (4,))}, Blocks([("w", (range(2),), numbered((2,)))]), ["w"])
    ((_, tensor),) = replay.tensors
    with pytest.raises(mx.RefitError, match=r"read w\[1:3\], which it did not when"):
        tensor[1:3].clone()
    replay.close()
    with pytest.raises(mx.RefitError, match="after the update had ended"):
        tensor[:2].clone()


@given(
    words=st.sampled_from([8, 1 << 16, (17 << 16) + 8]),
    density=st.sampled_from([0, 1e-4, 0.02, 0.2]),
    seed=st.integers(0, 9),
)
@settings(max_examples=20)
def test_a_delta_is_lossless(words, density, seed):
    generator = torch.Generator().manual_seed(seed)
    old = torch.randint(0, 1 << 15, (words,), dtype=torch.int16, generator=generator)
    flips = torch.rand(words, generator=generator) < density
    flips[-1] = True
    old, new = old.view(torch.uint8), torch.where(flips, ~old, old).view(torch.uint8)
    if (changes := delta.encode(old, new)) is None:
        assert flips.sum() > words / 4
        return
    assert len(changes) <= 4 * flips.sum() + 4 * (words // 65536 + 1)
    delta.apply(changes[:-2], old)
    assert not torch.equal(old, new)
    delta.apply(changes, old)
    assert torch.equal(old, new)


class MeshRank:
    def __init__(self, rank, folder):
        from torch.distributed.device_mesh import init_device_mesh

        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=4)
        self.mesh, self.trainer = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), mx.Trainer("run")

    def publish(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, parallel

        weights = {
            name: distribute_tensor(numbered(shape), self.mesh, placements)
            for name, shape, placements in [
                ("hybrid", (5, 3), [Replicate(), Shard(0)]),
                ("grid", (3, 5), [Shard(1), Shard(0)]),
                ("mostly empty", (1, 2), [Shard(0), Shard(0)]),
                ("replicated", (), [Replicate(), Replicate()]),
            ]
        }
        linear = torch.nn.Linear(4, 10, bias=False)
        linear.weight.data = numbered((10, 4), torch.float32)
        parallel.parallelize_module(linear, self.mesh["tp"], parallel.ColwiseParallel())
        fully_shard(linear, mesh=self.mesh["dp"])
        self.trainer.publish(1, {**weights, "fsdp over tp": linear.weight})
        partial = torch.distributed.tensor.DTensor.from_local(torch.ones(2), self.mesh, [Partial(), Replicate()])
        with pytest.raises(mx.RefitError, match="partial sum"):
            self.trainer.publish(2, {"sum": partial})

    def publish_drifted_replicas(self):
        from torch.distributed.tensor import DTensor, Replicate, Shard

        local = torch.full((2,), self.mesh.get_coordinate()[1] + (self.trainer.rank == 3))
        self.trainer.publish(3, {"drifted": DTensor.from_local(local, self.mesh, [Replicate(), Shard(0)])})


@pytest.mark.slow
def test_dtensors_on_a_mesh_of_two_dimensions(rollout, spawn, tmp_path):
    finish_all(ranks := [spawn(MeshRank, rank, tmp_path).begin("publish") for rank in range(4)])
    reader = rollout(lambda name, tensor: tensor)
    reader.update(1)
    shapes = {"hybrid": (5, 3), "grid": (3, 5), "mostly empty": (1, 2), "replicated": ()}
    assert reader.holds(
        {n: numbered(s) for n, s in shapes.items()} | {"fsdp over tp": numbered((10, 4), torch.float32)}
    )
    finish_all([rank.begin("publish_drifted_replicas") for rank in ranks])
    with pytest.raises(mx.RefitError, match="drifted differs between trainer ranks 1 and 3"):
        reader.update(3)


def test_a_checksum_is_the_same_through_a_device():
    from modelexpress.model.device.accelerator import HOST
    from modelexpress.refit.trainer import checksums

    tensor, on_host = numbered((700, 301)), checksums.Checksums().of(numbered((700, 301)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "HOST", None)
        through_device = checksums.Checksums()
        assert (
            through_device.of(tensor) == on_host != through_device.of(tensor.t()) and HOST in through_device._digesters
        )


def test_a_stream_of_whole_tensors_is_divided_and_may_reuse_its_buffer(trainers, rollout):
    weights, buffer = moe(1, hidden=512, layers=1), torch.empty(1 << 23, dtype=torch.bfloat16)
    for trainer in trainers(2):
        trainer.publish(1, ((n, buffer[: t.numel()].view(t.shape).copy_(t)) for n, t in weights.items()))
    reader = rollout()
    pulled = reader.update(1)
    assert reader.holds(weights)
    assert len(pulled.bytes_by_source) == 2 and max(pulled.bytes_by_source.values()) < 0.75 * pulled.shard_bytes


@pytest.mark.gpu
def test_from_a_device_and_onto_one(trainers, rollout):
    weights, reader = moe(1), rollout(tp=(1, 2), ep=(1, 2))
    trainers(2).publish(1, {name: tensor.cuda() for name, tensor in weights.items()})
    reader.pull(1)
    reader.model = {name: tensor.cuda() for name, tensor in reader.model.items()}
    reader.update(1)
    reader.model = {name: tensor.cpu() for name, tensor in reader.model.items()}
    assert reader.holds(weights)
