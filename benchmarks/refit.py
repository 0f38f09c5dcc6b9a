"""An update from 2 trainer ranks to 4 expert-parallel ranks, between hosts whose links are the limit."""

import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contenders import Fleet
from benchmarks.links import MEGABITS
from benchmarks.rows import at_least, at_most
from tests.refit.parties import Rollout, TrainerRank, moe, rows_of
from tests.support.network import Network, enter
from tests.support.processes import Remote, finish_all

HIDDEN = 1024
TRAINERS, ROLLOUTS = 2, 4


class OnHost:
    def link_bytes(self):
        """Received and sent, with all headers and control messages."""
        counters = re.search(r"eth0:(.*)", Path("/proc/thread-self/net/dev").read_text())[1].split()
        return int(counters[0]), int(counters[8])

    def join_gloo(self, folder, rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        dist.init_process_group("gloo", init_method=f"file://{folder}/s", rank=rank, world_size=TRAINERS + ROLLOUTS)
        self.trainers = dist.new_group(range(TRAINERS))
        self.audience = dist.new_group([0, *range(TRAINERS, TRAINERS + ROLLOUTS)])


class Training(TrainerRank, OnHost):
    def __init__(self, namespace, rank, **settings):
        enter(namespace)
        super().__init__(rank, TRAINERS, **settings)

    def step(self, seed, changed=0.0):
        self.shards = dict(rows_of(moe(seed, changed, HIDDEN), self.trainer.rank, TRAINERS))

    def send(self, version, base=None):
        self.trainer.publish(version, self.shards, base=base)

    def gather_and_broadcast(self):
        """A tensor is broadcast while the next is gathered."""
        sending = []
        for shard in self.shards.values():
            whole = torch.empty(shard.shape, dtype=shard.tensor.dtype)
            dist.gather(shard.tensor, list(whole.chunk(TRAINERS)) if not self.trainer.rank else None, 0, self.trainers)
            if not self.trainer.rank:
                sending.append(dist.broadcast(whole, 0, self.audience, async_op=True))
        for work in sending:
            work.wait()


class Serving(Rollout, OnHost):
    def __init__(self, namespace, rank, **settings):
        enter(namespace)
        super().__init__(settings=settings, ep=(rank, ROLLOUTS))
        self.shapes = {name: tensor.shape for name, tensor in moe(1, hidden=HIDDEN).items()}

    def receive_broadcast(self):
        for name, shape in self.shapes.items():
            dist.broadcast(whole := torch.empty(shape, dtype=torch.bfloat16), 0, self.audience)
            self.load([(name, whole)])

    def shard_bytes(self):
        return sum(tensor.nbytes for tensor in self.model.values())


def on_all(remotes, method, *args, **kwargs):
    return finish_all([remote.begin(method, *args, **kwargs) for remote in remotes])


def measured(trainers, rollouts, seed, changed, send, receive):
    """Seconds, the most bytes that one rollout rank received, and the bytes that the trainer sent."""
    on_all(trainers, "step", seed, changed)
    before, started = on_all([*trainers, *rollouts], "link_bytes"), time.monotonic()
    finish_all([*map(send, trainers), *map(receive, rollouts)])
    seconds, after = time.monotonic() - started, on_all([*trainers, *rollouts], "link_bytes")
    moved = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(before, after, strict=True)]
    if not all(on_all(rollouts, "holds_seed", seed, changed, HIDDEN)):
        raise RuntimeError("a rank has the wrong weights")
    return seconds, max(received for received, _ in moved[TRAINERS:]), sum(sent for _, sent in moved[:TRAINERS])


def run():
    with (
        Network() as network,
        Fleet(0, network=network, transport="tcp") as fleet,
        tempfile.TemporaryDirectory() as folder,
    ):

        def start(kind, count):
            remotes = [Remote(kind, network.host(MEGABITS)[0], rank, **fleet.settings) for rank in range(count)]
            for remote in remotes:
                fleet.callback(remote.kill)
            return remotes

        trainers, rollouts = start(Training, TRAINERS), start(Serving, ROLLOUTS)
        finish_all([remote.begin("join_gloo", folder, rank) for rank, remote in enumerate([*trainers, *rollouts])])

        def ours(version, seed, changed=0.0, base=None):
            send, receive = (
                lambda r: r.begin("send", version, base),
                lambda r: r.begin("update", version, expected=True),
            )
            return measured(trainers, rollouts, seed, changed, send, receive)

        first = ours(0, 4)[0]
        seconds, received, sent = map(
            statistics.median, zip(*(ours(4 - seed, seed) for seed in (3, 2, 1)), strict=True)
        )
        delta_seconds, _, delta_sent = ours(4, 5, changed=0.02, base=3)
        gloo = lambda r: r.begin("gather_and_broadcast"), lambda r: r.begin("receive_broadcast")
        their_seconds, their_received, _ = min(measured(trainers, rollouts, seed, 0, *gloo) for seed in (6, 7))
        shard = rollouts[0].shard_bytes()

    yield at_most(
        "Refit: bytes that a rank receives, against its shard",
        received / shard,
        1.15,
        f"gloo {their_received / shard:.2f}",
    )
    ideal = 8 * their_received / MEGABITS / 1e6
    beside = f"{seconds:.2f} s ({first:.2f} s with planning); gloo {their_seconds:.2f} s"
    yield at_least(
        "Refit of 4 EP ranks from 2 trainer ranks, times faster than gloo", their_seconds / seconds, 2, beside
    )
    beside = f"{ideal:.2f} s; the trainer sends {sent / their_received:.2f} copies"
    yield at_least("The same against an ideal broadcast of a single copy", ideal / seconds, 2, beside)
    yield at_most(
        "Refit: bytes sent as a delta with 2% changed, % of a full sync",
        100 * delta_sent / sent,
        8,
        f"{delta_seconds:.2f} s",
    )
