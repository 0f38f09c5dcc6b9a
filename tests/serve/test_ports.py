"""A worker has one control port and one data port, whatever it serves."""

import dataclasses
import os
import subprocess

import pytest

import modelexpress as mx
from tests.refit.parties import Rollout, TrainerRank
from tests.support.workers import IDENTITY, Worker, random_weights, same


def listening_ports(party):
    return subprocess.check_output(["ss", "-Hltnp"], text=True).count(f"pid={os.getpid()},")


def share_three(worker):
    for seed in (1, 2, 3):
        worker.peer.share(dataclasses.replace(IDENTITY, revision=f"r{seed}"), 0, random_weights(seed))


def withdraw_the_second(worker):
    worker.peer._worker.shares[1].withdraw()


def test_shares_use_the_same_two_ports_and_withdraw_alone(registry, spawn, new_peer):
    source = spawn(Worker, transport="tcp")
    source.run(share_three)
    source.run(withdraw_the_second)
    assert source.run(listening_ports) == 2
    for seed in (1, 3):
        new_peer().load(dataclasses.replace(IDENTITY, revision=f"r{seed}"), 0, weights := random_weights(0))
        assert same(weights, random_weights(seed))
    with pytest.raises(mx.LoadError):
        new_peer().load(dataclasses.replace(IDENTITY, revision="r2"), 0, random_weights(0))


@pytest.mark.slow
def test_a_trainer_and_its_readers_use_two_ports_for_all_bundles(registry, spawn):
    trainer = spawn(TrainerRank, 0, 1, transport="tcp")
    readers = [spawn(Rollout, settings={"transport": "tcp"}, ep=(rank, 2), tp=(rank, 2)) for rank in range(2)]
    trainer.publish(1, 1, hidden=32)
    for reader in readers:
        reader.update(1)
    assert [party.run(listening_ports) for party in (trainer, *readers)] == [2, 2, 2]
