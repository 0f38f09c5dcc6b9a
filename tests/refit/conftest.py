import contextlib

import pytest

import modelexpress as mx
from tests.refit.parties import Rollout, rows_of


class Trainers(list):
    def publish(self, version, weights, **options):
        for trainer in self:
            trainer.publish(version, rows_of(weights, trainer.rank, trainer.world_size), **options)


@pytest.fixture
def trainers(registry, stack):
    """The ranks of one trainer, in this process."""
    return lambda count, run="run", **settings: Trainers(
        stack.enter_context(mx.Trainer(run, rank, count, mx.Settings(**settings))) for rank in range(count)
    )


@pytest.fixture
def rollout(registry, stack):
    return lambda *args, **options: stack.enter_context(contextlib.closing(Rollout(*args, **options)))
