import functools

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.engines.vllm.checkpoints import make

    return functools.cache(lambda kind, seed=1: make(kind, tmp_path_factory.mktemp("checkpoint") / kind, seed))


@pytest.fixture
def start(stack):
    """Starts a replica and waits until it is up."""
    from tests.engines.vllm.ranks import Rank, Replica

    def start(model, kind=Rank, wait=True, **options):
        replica = Replica(kind, model, **options)
        stack.callback(replica.kill)
        return replica.wait() if wait else replica

    return start


@pytest.fixture
def config_of():
    """vLLM's real config for a `vllm serve` command line."""
    import tests.engines.vllm.preload  # noqa: F401
    from modelexpress.engines.vllm.identity import command

    return lambda model, *flags: command.engine_config(command.parse(str(model), ["--enforce-eager", *flags]))
