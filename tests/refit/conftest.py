import contextlib

import pytest

from tests.refit.parties import Rollout


@pytest.fixture
def rollout(registry, stack):
    return lambda *args, **options: stack.enter_context(contextlib.closing(Rollout(*args, **options)))
