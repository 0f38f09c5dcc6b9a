import os

import pytest

from tests.engines.vllm.conftest import checkpoint  # noqa: F401
from tests.support.processes import WORKER

# SGLang pins each rank to its cores. Tests that run at once get a core each.
_CORES = sorted(os.sched_getaffinity(0))
CORE = str(_CORES[WORKER % len(_CORES)])
os.environ.update(SGLANG_HOST_IP="127.0.0.1", SGLANG_NCCL_SO_PATH="/none", SGLANG_CPU_OMP_THREADS_BIND=CORE)


@pytest.fixture
def start(stack):
    from tests.engines.sglang.ranks import PEERS, Replica

    def start(model, *flags, size=1, peers=True, wait=True, **options):
        replica = Replica(model, [*(PEERS if peers else []), *flags], size, **options)
        stack.callback(replica.kill)
        return replica.wait() if wait else replica

    return start


@pytest.fixture
def serve(stack, tmp_path_factory):
    from tests.engines.sglang.server import Server

    def serve(model, *flags, **options):
        server = Server(model, flags, tmp_path_factory.mktemp("server") / "log", **options)
        stack.callback(server.kill)
        return server.wait()

    return serve
