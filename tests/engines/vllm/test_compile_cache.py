"""Real vLLM and real Inductor. What counts is that a cache is used, by the engine's own account."""

import functools
import os
import re
import shutil

import pytest

from modelexpress.caches import scan
from modelexpress.caches.kinds import kind_named
from modelexpress.engines.process import EngineProcess
from tests.caches.test_caches import plant
from tests.engines.vllm.compiling import Compiling, host
from tests.engines.vllm.load.test_generation import TP2_EP, origins
from tests.engines.vllm.training import REFIT, publish, refit
from tests.support.processes import RemoteError, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.generates, pytest.mark.compile_cache]


def lines(replica, start):
    return [line for log in replica.log() for line in log if line.startswith(start)]


@pytest.mark.sweep
def test_a_second_replica_compiles_nothing(checkpoint, trainers, start, tmp_path):
    model, options = checkpoint("moe"), {"kind": Compiling, **TP2_EP, **REFIT}
    source = start(model, env=host(tmp_path / "source"), **options)
    assert all(account["compiled"] == 1 for account in source.account())
    wait_until(lambda: lines(source, "caches shared"))
    # A file that named the source's folder would otherwise still work.
    shutil.move(tmp_path / "source/vllm/torch_compile_cache", tmp_path / "moved")

    target = start(model, env=host(tmp_path / "elsewhere", MX_TOPOLOGY="rack=2"), **options)
    assert target.account() == [{"compiled": 0, "loaded": 1, "graph misses": 0, "compiler runs": []}] * 2, target.log()
    assert origins(target) == [["peer"]] * 2 and len(lines(target, "caches installed")) == 1
    shutil.move(tmp_path / "moved", tmp_path / "source/vllm/torch_compile_cache")
    assert target.run(triton_folder) == [str(tmp_path / "elsewhere/home/.triton/cache")] * 2
    before = source.answers()
    assert target.answers() == before

    # Compiled code must see the weights of a refit too.
    publish(trainers(1), 1, checkpoint("moe", 2))
    refit(target, 1)
    joiner = start(model, env=host(tmp_path / "third", MX_RUN="run"), **options)
    assert origins(joiner) == [["peer"]] * 2 and all(account["compiled"] == 0 for account in joiner.account())
    assert target.answers() == joiner.answers() != before

    stop = functools.partial(stop_before_compiling, log := tmp_path / "log")
    other = start(model, env=host(tmp_path / "other"), before=stop, wait=False, max_num_seqs=7, **options)
    with pytest.raises(RemoteError, match="stopped before compiling"):
        other.wait()
    assert re.search(r"no source has this id.*differs in \S*vllm config", log.read_text())
    assert not list((tmp_path / "other/vllm").glob("torch_compile_cache/**/*"))


@pytest.mark.parametrize(("indices", "is_kept"), [([0], True), ([4], False), ([0, 4], True)])
def test_a_peers_graph_for_another_device_index_is_dropped_and_a_local_one_never(
    indices, is_kept, tmp_path, monkeypatch
):
    """The index is made up, since there is no GPU."""
    from modelexpress.engines.vllm import caches

    monkeypatch.setattr(caches, "process", EngineProcess())
    plant(graph := tmp_path / "key/rank_0_0", {"model": "", "device_index": "0"})
    for index in indices:
        monkeypatch.setattr(caches, "_device_index", lambda index=index: index)
        assert caches._load_aot(lambda model, path: os.path.exists(path), None, str(graph / "model")) == is_kept
        caches.process.caches.warmed_up()
    shared = [
        file.path for entry in scan.entries(kind_named("torch.compile"), tmp_path, [tmp_path]) for file in entry.files
    ]
    assert shared == ["key/rank_0_0/device_index", "key/rank_0_0/model"] * is_kept
    assert not is_kept or (graph / "device_index").read_text() == "0"


def test_triton_is_not_sent_to_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    from modelexpress.engines.vllm import caches

    plant(tmp_path, {"home": "a file"})
    monkeypatch.setattr(os, "environ", {"TRITON_HOME": str(tmp_path / "home")})
    caches._pin_triton_folder()
    assert "TRITON_CACHE_DIR" not in os.environ


def triton_folder(rank):
    return os.environ["TRITON_CACHE_DIR"]


def stop_before_compiling(log):
    """It would only compile as the first replica did, which takes most of this test's time."""
    import logging

    from vllm.v1.worker.cpu_worker import CPUWorker

    logging.getLogger("modelexpress").addHandler(logging.FileHandler(log))  # Either rank may be the one that asks.

    def stop(worker):
        raise RuntimeError("stopped before compiling")

    CPUWorker.determine_available_memory = stop
