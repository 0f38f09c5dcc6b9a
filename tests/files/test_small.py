"""Small files and adapters, between workers that have no engine."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

import modelexpress as mx
from modelexpress.caches.archive import pack_files
from modelexpress.caches.fetch import shard_of
from modelexpress.errors import FilesError
from modelexpress.files import adapters, small
from modelexpress.files.adapters import Adapters
from modelexpress.files.install import install
from modelexpress.files.locate import locate
from modelexpress.files.snapshot import Snapshot
from modelexpress.identity.checkpoint.revision import names_absent_weights, revision_of
from modelexpress.identity.source import SMALL_FILES
from modelexpress.registry import labels
from modelexpress.serve.worker import Worker
from modelexpress.wire import peer_pb2
from tests.caches.test_caches import plant
from tests.files.test_downloads import contents
from tests.support.hub import COMMIT, REPO, Hub
from tests.support.processes import free_port, wait_until
from tests.support.workers import IDENTITY, held

DATA = {"config.json": '{"auto_map": {"AutoConfig": "own.Config"}}', "tokenizer.model": "t", "sub/chat.jinja": "c"}
NEVER = {"README.md": "r", "training_args.bin": "pickle", "kernel.so": "s", "model.safetensors.index.json": "{}"}


@pytest.fixture
def worker(registry, stack):
    def new(**settings):
        stack.callback((worker := Worker(mx.Settings(**settings))).close)
        return worker

    return new


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The target's, while nothing answers at the Hub's address."""
    monkeypatch.setenv("HF_HUB_CACHE", str(folder := tmp_path / "target"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder))
    point_at(monkeypatch, f"http://127.0.0.1:{free_port()}")
    return folder


def point_at(monkeypatch, endpoint):
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def source(worker, tmp_path):
    def source(files=DATA, commit=COMMIT, dated=1000, edit=lambda path: None, **settings):
        plant(folder := tmp_path / f"{commit}-{len(files)}", files)
        save_file({"lm_head.weight": torch.zeros(2)}, folder / "model.safetensors")
        snapshot = Snapshot(REPO, commit, f"{folder}-cache")
        for path in [path for path in folder.rglob("*") if path.is_file()]:
            snapshot.add(path.relative_to(folder).as_posix(), [path.read_bytes()], path.stat().st_size)
        snapshot.point("main", dated)
        edit(snapshot.path)
        small.share(sharing := worker(**settings), REPO, snapshot, snapshot.path)
        return sharing

    return source


def installed(cache, commit=COMMIT):
    found = contents(cache / "models--org--name/snapshots" / commit)
    assert list(json.loads(found.pop(small.HEADERS))) == ["lm_head.weight"]
    return found


@pytest.mark.slow
def test_only_the_name_is_needed_even_when_only_a_holder_is_left(source, cache, start_holder):
    sharing, _ = source(DATA | NEVER | {"own.py": "code"}), start_holder(REPO)
    wait_until(held)
    sharing.close()
    path = locate(REPO, None)
    assert installed(cache) == DATA
    assert (revision_of(path), names_absent_weights(path)) == (COMMIT, True)
    assert huggingface_hub.try_to_load_from_cache(REPO, "config.json", cache) == f"{path}/config.json"


@pytest.mark.parametrize("status, asks_peers", [(200, False), (401, False), (404, False), (429, True), (503, True)])
def test_peers_are_asked_only_if_the_hub_gives_no_answer(status, asks_peers, cache, tmp_path, monkeypatch):
    plant(tmp_path / "hub", DATA)
    (cached := Snapshot(REPO, COMMIT)).add("config.json", [b"{}"], 2)
    cached.point("main")
    asked = []
    failed = subprocess.CompletedProcess([], 1, "", "no source")
    monkeypatch.setattr("subprocess.run", lambda command, **options: asked.append(command) or failed)
    with contextlib.closing(Hub(tmp_path / "hub")) as hub:
        hub.status = status
        point_at(monkeypatch, hub.endpoint)
        assert locate(REPO, None) == REPO
    assert bool(asked) == asks_peers


def test_a_cache_that_has_weights_keeps_its_own_commit(source, cache):
    source()
    (own := Snapshot(REPO, "cd" * 20)).add("model.safetensors", [b"w"], 1)
    own.point("main")
    assert (locate(REPO, "main"), list(own.branches())) == (REPO, ["main"])


def test_a_branch_means_its_newest_commit_and_the_fullest_source_serves(source, worker, cache):
    old, new = "01" * 20, "02" * 20
    source({"config.json": "old"}, old, dated=1000)
    source({"config.json": "new", "generation_config.json": "g"}, new, dated=1500)
    source({"config.json": "new"}, new, dated=2000)
    install(worker(), REPO, "main")
    install(worker(), REPO, old)
    assert installed(cache, new) == {"config.json": "new", "generation_config.json": "g"}
    assert installed(cache, old) == {"config.json": "old"}
    assert Snapshot(REPO, new).branches() == {"main": 1500}
    with pytest.raises(FilesError, match="no source shares revision v2"):
        install(worker(), REPO, "v2")


@pytest.mark.parametrize("ours, theirs", [(True, True), (True, False), (False, True)])
def test_code_travels_only_if_both_sides_take_compile_caches(ours, theirs, source, worker, cache):
    code = {"own.py": "code", "processor_config.json": '{"auto_map": {"AutoProcessor": "org/other--m.P"}}'}
    source(DATA | code, artifact_transfer=theirs)
    said = install(worker(artifact_transfer=ours), REPO, "main")
    assert installed(cache) == DATA | (code if ours and theirs else {})
    assert ("MX_ARTIFACT_TRANSFER" in said) != (ours and theirs)


@pytest.mark.parametrize(
    "name, content",
    [
        ("own.py", b"code"),
        ("model.safetensors", b"weights"),
        ("config.json", b'{"a": {"\\u0061uto_map": {"AutoConfig": ["org/other-\\u002dm.C"]}}}'),
        ("../../refs/main.json", b""),
    ],
)
def test_a_source_cannot_pass_off_anything_else_as_a_small_file(name, content, worker, cache):
    archive = pack_files({"tokenizer.json": b"{}", name: content})
    shard = shard_of(small.identity_for(REPO, SMALL_FILES), archive, {labels.SLOTS: f"{COMMIT} main"})
    worker().offer(shard, peer_pb2.Summary())
    with pytest.raises(mx.ModelExpressError, match=r"may not travel that way|does not stay inside"):
        install(worker(), REPO, "main")
    assert not cache.exists()


def test_an_edited_file_is_not_shared(source):
    with pytest.raises(FilesError, match=r"config\.json is not as the Hub's client left it"):
        source(edit=lambda path: (path / "config.json").write_text("{}"))


def adapter(folder, weights):
    plant(folder, {"adapter_config.json": "{}", "adapter_model.safetensors": weights, "other.py": "code"})
    return folder


def pulled(server, name):
    found = server.pull(name)
    return found and contents(Path(found.folder))["adapter_model.safetensors"]


def test_an_adapter_is_found_by_its_exact_name_and_base(worker, tmp_path):
    first, second = Adapters(worker(), IDENTITY), Adapters(worker(), IDENTITY)
    first.share("../Sql", adapter(tmp_path / "one", "one"), {"flag": True})
    found = second.pull("../Sql")
    assert (sorted(os.listdir(found.folder)), found.options) == (sorted(adapters._FILES), {"flag": True})
    second.forget("../Sql")
    assert not os.path.exists(found.folder)
    assert second.pull("../sql") is None
    assert Adapters(worker(), dataclasses.replace(IDENTITY, revision="r2")).pull("../Sql") is None
    first.forget("../Sql")
    assert second.pull("../Sql") is None


def test_servers_that_disagree_supply_no_adapter_and_a_holder_never_overrules_them(worker, start_holder, tmp_path):
    first, second, third = (Adapters(worker(), IDENTITY) for _ in range(3))
    first.share("sql", adapter(tmp_path / "one", "one"), {})
    holder = start_holder()
    wait_until(held)
    first.forget("sql")
    assert pulled(third, "sql") == "one"
    os.kill(holder.process.pid, signal.SIGSTOP)
    second.share("sql", adapter(tmp_path / "two", "two"), {})
    assert pulled(third, "sql") == "two"
    first.share("sql", tmp_path / "one", {})
    with pytest.raises(FilesError, match="2 different adapters"):
        third.pull("sql")
