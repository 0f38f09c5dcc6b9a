import sys

import pytest

from tests.engines.trtllm import engine
from tests.engines.trtllm.model import write_checkpoint
from tests.support.processes import RegistryProcess


@pytest.fixture(scope="package")
def url():
    """One registry for all: each test's checkpoint has a name of its own."""
    registry = RegistryProcess()
    yield f"http://{registry.address}"
    registry.kill()


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / tmp_path.name)


@pytest.fixture
def replica(url, folder, stack, monkeypatch):
    """Makes a replica of one rank in this process."""
    for name, module in engine.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv("MX_TRANSPORT", "tcp")

    def make(folder=folder, url=url, **options):
        loader = engine.ModelLoader(folder, url, **options)
        stack.callback(loader.cleanup)
        return loader

    return make


@pytest.fixture
def lines(caplog):
    """The loads' log lines so far."""
    caplog.set_level("INFO", "modelexpress")
    return lambda: [line for line in caplog.messages if line.startswith("loaded:")]
