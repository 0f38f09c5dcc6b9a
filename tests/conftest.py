import contextlib
import importlib.util
import os

import pytest
from hypothesis import settings

from tests.support.network import Network
from tests.support.processes import CONTEXT, HolderProcess, RegistryProcess, Remote, cpu_environment

ENGINES = ["vllm", "sglang"]
# It has an environment of its own.
collect_ignore = [] if importlib.util.find_spec("sglang") else ["engines/sglang"]

# Set before torch and vLLM are imported. Everything stays on loopback.
os.environ.update(cpu_environment())
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
)
for name in [name for name in os.environ if name.startswith(("MX_", "MODEL_EXPRESS_", "REDIS_URL"))]:
    del os.environ[name]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_finish(session):
    engines = [name for name in ENGINES if any(item.get_closest_marker(name) for item in session.items)]
    CONTEXT.set_forkserver_preload(
        [
            "tests.support.workers",
            "modelexpress.cli.app",
            "modelexpress.cli.hold",
            "modelexpress.cli.serve",
            *(f"tests.engines.{name}.preload" for name in engines),
            *{item.module.__name__ for item in session.items if item.path.name == "test_megatron.py"},
        ]
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only gpu tests may skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"only gpu tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def spawn(stack):
    def spawn(kind, *args, **kwargs):
        remote = Remote(kind, *args, **kwargs)
        stack.callback(remote.kill)
        return remote

    return spawn


@pytest.fixture
def start_registry(stack):
    def start(**options):
        registry = RegistryProcess(**options)
        stack.callback(registry.kill)
        return registry

    return start


@pytest.fixture
def registry(start_registry, monkeypatch):
    """A registry process, named in MX_SERVER_ADDRESS."""
    registry = start_registry()
    monkeypatch.setenv("MX_SERVER_ADDRESS", registry.address)
    return registry


@pytest.fixture
def start_holder(registry, stack, tmp_path):
    def start(*arguments, folder="held", **options):
        holder = HolderProcess(tmp_path / folder, *(arguments or ["org/model"]), **options)
        stack.callback(holder.kill)
        return holder

    return start


@pytest.fixture
def valkey(stack):
    from tests.support.servers import Valkey

    server = Valkey()
    stack.callback(server.kill)
    server.skip_recovery()
    return server


@pytest.fixture
def redis_6(stack):
    from tests.support.servers import REDIS_6, Valkey

    server = Valkey(program=REDIS_6)
    stack.callback(server.kill)
    server.skip_recovery()
    return server


@pytest.fixture
def network(stack):
    return stack.enter_context(Network())


@pytest.fixture
def new_peer(stack):
    import modelexpress as mx

    return lambda **settings: stack.enter_context(mx.Peer(mx.Settings(**settings)))


@pytest.fixture
def trainers(registry, stack):
    """The ranks of one trainer, in this process."""
    import modelexpress as mx
    from tests.refit.parties import Trainers

    return lambda count, run="run", **settings: Trainers(
        stack.enter_context(mx.Trainer(run, rank, count, mx.Settings(**settings))) for rank in range(count)
    )


@pytest.fixture
def rollout(registry, stack):
    """A rollout rank with no engine, in this process."""
    from tests.refit.parties import Rollout

    return lambda *args, **options: stack.enter_context(contextlib.closing(Rollout(*args, **options)))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch, request):
    if not any(map(request.node.get_closest_marker, [*ENGINES, "install"])):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
