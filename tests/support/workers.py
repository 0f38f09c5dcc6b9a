"""Weights and workers that several test files use."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import torch

import modelexpress as mx
import modelexpress.load.peer
from modelexpress.cli.fleet.listing import describe_fleet
from modelexpress.registry.client.connection import for_commands

IDENTITY = mx.SourceIdentity(model_name="org/model", revision="r1", dtype="float32")


def random_weights(seed, megabytes=6, device="cpu"):
    """Large, small, odd-sized and empty tensors. Seed 0 gives zeros."""
    generator = np.random.default_rng(seed)
    sizes = {
        "large": megabytes << 19,
        "odd": (megabytes << 19) - 3,
        "empty": 0,
        **{f"small{n}": n for n in range(1, 40)},
    }
    arrays = {name: generator.integers(0, 256 if seed else 1, size, np.uint8) for name, size in sizes.items()}
    return {
        name: torch.empty(len(array), dtype=torch.uint8, device=device).copy_(torch.from_numpy(array))
        for name, array in arrays.items()
    }


def same(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name].cpu(), right[name].cpu()) for name in left)


def fill(weights, seed, megabytes=6):
    for name, tensor in random_weights(seed, megabytes).items():
        weights[name].copy_(tensor)


def leave_nothing_out():
    """As for a model whose loading touches its rotary table."""
    from modelexpress.model.build.untouched import Untouched

    Untouched.names = lambda self, contents: frozenset()


def listed_loads(**settings):
    with contextlib.closing(for_commands(mx.Settings(**settings))) as registry:
        return [load for source in describe_fleet(registry, "") for load in source["loads"]]


def held(model="", source_type=None):
    """The ids, with their ranks, that holders offer."""
    with contextlib.closing(for_commands(mx.Settings())) as registry:
        return sorted(
            (source["mx_source_id"], shard["rank"])
            for source in describe_fleet(registry, model)
            for shard in source["shards"]
            for worker in shard["workers"]
            if worker["is_holder"] and source_type in (None, source["identity"]["mx_source_type"])
        )


def count_waiters(**settings):
    """The loads that the registry shows as waiting for, or pulling from, another replica."""
    return sum(bool(load["upstreams"]) for load in listed_loads(**settings))


class Worker:
    """A user's process."""

    def __init__(self, megabytes=6, **settings):
        self.megabytes = megabytes
        self.weights = random_weights(0, megabytes)
        self.settings = mx.Settings(**settings)
        self.peer = mx.Peer(self.settings)

    def share(self, seed, identity=IDENTITY):
        fill(self.weights, seed, self.megabytes)
        self.peer.share(identity, rank=0, weights=self.weights)

    def load(self, seed=None, storage_seconds=0, busy=True, note=None, until=None):
        """Storage holds the weights of `seed`. Each read of it appends a line to the file `note`, and ends early
        once the file `until` exists."""

        def read_storage():
            if note:
                with open(note, "a") as file:
                    print(os.getpid(), file=file)
            deadline = time.monotonic() + storage_seconds
            while time.monotonic() < deadline and not (until and until.exists()):
                time.sleep(0.02)
                if busy:
                    Path(torch.__file__).read_bytes()
            fill(self.weights, seed, self.megabytes)

        return self.peer.load(IDENTITY, rank=0, weights=self.weights, fallback=None if seed is None else read_storage)

    def run(self, function, *args):
        """Calls a function of the test's with this worker."""
        return function(self, *args)

    def holds(self, seed):
        return same(self.weights, random_weights(seed, self.megabytes))

    def flip_a_bit(self, name="large"):
        self.weights[name][-1] ^= 1

    def cpu_share_while_idle(self, seconds):
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds
