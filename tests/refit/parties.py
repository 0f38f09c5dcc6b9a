"""Trainer ranks and rollout ranks with no engine, for the tests and the benchmarks."""

import torch

import modelexpress as mx
from modelexpress.refit.receiver.stored import receiver_for
from modelexpress.serve.worker import Worker

EXPERTS = 8


def moe(seed, changed=0.0, hidden=256, layers=2):
    """A checkpoint with fused experts. `changed` is the part of seed 1's values that are this seed's instead."""
    shapes = {"embed": (4 * hidden, hidden)}
    for layer in range(layers):
        shapes[f"{layer}.norm"] = (hidden,)
        shapes[f"{layer}.qkv"], shapes[f"{layer}.out"] = (3 * hidden, hidden), (hidden, hidden)
        shapes[f"{layer}.experts.up"] = (EXPERTS, 4 * hidden, hidden)
        shapes[f"{layer}.experts.down"] = (EXPERTS, hidden, 2 * hidden)
    generator = torch.Generator().manual_seed(seed)
    weights = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    for tensor in weights.values():
        tensor.view(torch.int16).random_(0, 0x4000, generator=generator)
    if changed:
        for name, tensor in moe(1, hidden=hidden, layers=layers).items():
            is_new = torch.rand(tensor.shape, generator=generator) < changed
            weights[name] = torch.where(is_new, weights[name], tensor)
    return weights


def rows_of(weights, rank, world_size):
    """As FSDP2 shards them."""
    for name, tensor in weights.items():
        if not tensor.dim():
            yield name, tensor
            continue
        step = -(-len(tensor) // world_size)
        start = min(rank * step, len(tensor))
        yield name, mx.Slice(tensor[start : start + step], (start, *[0] * (tensor.ndim - 1)), tensor.shape)


def shard_of(name, tensor, tp=(0, 1), ep=(0, 1)):
    if "experts" in name:
        return tensor.chunk(ep[1])[ep[0]]
    return tensor if "norm" in name else tensor.chunk(tp[1], dim=int("out" in name))[tp[0]]


class Rollout:
    """Its model is what `select` takes of each tensor."""

    def __init__(self, select=shard_of, run="run", settings=None, **position):
        self.worker = Worker(mx.Settings(**settings or {}))
        self.receiver = receiver_for(run, self.worker)
        self.select = lambda name, tensor: select(name, tensor, **position)
        self.model, self.plans = {}, 0

    def load(self, tensors):
        for name, tensor in tensors:
            if (part := self.select(name, tensor)) is not None:
                if name not in self.model or self.model[name].shape != part.shape:
                    self.model[name] = torch.zeros(part.shape, dtype=part.dtype)
                self.model[name].copy_(part)

    def pull(self, version, **options):
        receiver = self.receiver
        with receiver.run.hold_version(str(version)):
            found = receiver.run.find(str(version), **options)
            if not receiver.is_planned(found):
                self.plans += 1
                with receiver.planning(found) as tensors:
                    self.load(tensors)
            return receiver.pull(found)

    def update(self, version, **options):
        pulled = self.pull(version, **options)
        with self.receiver.tensors() as tensors:
            self.load(tensors)
        return pulled

    def holds(self, weights):
        wanted = {name: part for name, tensor in weights.items() if (part := self.select(name, tensor)) is not None}
        return wanted.keys() == self.model.keys() and all(torch.equal(self.model[n], wanted[n]) for n in wanted)

    def holds_seed(self, *args, **kwargs):
        return self.holds(moe(*args, **kwargs))

    def run(self, function, *args):
        return function(self, *args)

    def close(self):
        self.receiver.close()
        self.worker.close()


class Trainers(list):
    def publish(self, version, weights, **options):
        for trainer in self:
            trainer.publish(version, rows_of(weights, trainer.rank, trainer.world_size), **options)


class TrainerRank:
    def __init__(self, rank, world_size, **settings):
        self.trainer = mx.Trainer("run", rank, world_size, mx.Settings(**settings))

    def publish(self, version, *args, base=None, **kwargs):
        trainer = self.trainer
        trainer.publish(version, rows_of(moe(*args, **kwargs), trainer.rank, trainer.world_size), base=base)

    def wait(self):
        self.trainer.wait()

    def run(self, function, *args):
        return function(self, *args)
