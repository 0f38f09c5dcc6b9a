"""The model file service, with real clients and a stand-in for the Hub."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import modelexpress as mx
from modelexpress.errors import RegistryError
from modelexpress.identity.checkpoint.revision import revision_of
from modelexpress.processes import family
from modelexpress.registry.client.connection import for_commands
from modelexpress.wire import model_pb2 as pb
from tests.caches.test_caches import plant
from tests.support.hub import COMMIT, REPO, Hub
from tests.support.processes import ROOT, fork_command, free_port

FILES = {
    "config.json": "{}",
    "model.safetensors": "weights " * 600_000,
    "sub folder/empty.txt": "",
    "README.md": "words",
    ".gitattributes": "* text",
}


@pytest.fixture
def hub(stack, tmp_path, monkeypatch):
    plant(tmp_path / "hub", FILES)
    hub = stack.enter_context(contextlib.closing(Hub(tmp_path / "hub")))
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MODEL_EXPRESS_CACHE_DIRECTORY", str(tmp_path / "registry"))
    return hub


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def download(cache, *options, model=REPO, env=None):
    return fork_command("download", model, "--cache-dir", cache, *options, env=env)


def snapshot(cache):
    return cache / "models--org--name/snapshots" / COMMIT


UPSTREAMS_CLIENT = """
import sys
from modelexpress.model_client import ModelCacheClient
client = ModelCacheClient(sys.argv[1], sys.argv[2])
client.install_weight_files("org/name", client.install_metadata_snapshot("org/name"))
"""


@pytest.mark.slow
def test_upstreams_client_gets_the_hubs_files(hub, registry, tmp_path):
    command = [sys.executable, "-c", UPSTREAMS_CLIENT, registry.address, tmp_path / "theirs"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT / ".build/upstream")}, cwd=tmp_path, check=True)
    assert contents(snapshot(tmp_path / "theirs")) == FILES


@pytest.mark.slow
def test_many_hosts_and_two_registries_cause_one_download(hub, start_registry, tmp_path):
    addresses = [start_registry().address for _ in range(2)]
    hub.is_open.clear()
    with ThreadPoolExecutor(4) as pool:
        hosts = [
            pool.submit(download, tmp_path / str(n), env={"MX_SERVER_ADDRESS": addresses[n % 2]}) for n in range(4)
        ]
        assert hub.is_asked_for_weights.wait(60)
        refusal = fork_command("clear", REPO, env={"MX_SERVER_ADDRESS": addresses[0]})
        hub.is_open.set()
    assert "is being downloaded" in refusal.stderr
    assert [host.result().stdout for host in hosts] == [f"{snapshot(tmp_path / str(n))}\n" for n in range(4)]
    assert any("downloading, " in host.result().stderr for host in hosts)
    assert hub.sent["model.safetensors"] == 1
    assert contents(snapshot(tmp_path / "3")) == FILES
    assert revision_of(REPO, commit=COMMIT, hub_cache=str(tmp_path / "3")) == COMMIT
    assert (tmp_path / "3/models--org--name/refs/main").read_text() == COMMIT


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["child", "registry"])
def test_a_download_is_taken_over_when_its_owner_dies(victim, hub, start_registry, tmp_path, monkeypatch):
    registry = start_registry(port=free_port())
    monkeypatch.setenv("MX_SERVER_ADDRESS", registry.address)
    hub.is_open.clear()
    with ThreadPoolExecutor() as pool:
        host = pool.submit(download, tmp_path / "host")
        try:
            assert hub.is_asked_for_weights.wait(60)
            (child,) = set(family(registry.process.pid)) - {registry.process.pid}
            hub.is_asked_for_weights.clear()
            if victim == "child":
                os.kill(child, signal.SIGKILL)
            else:
                registry.kill()
                start_registry(port=registry.port)
            assert hub.is_asked_for_weights.wait(60)
        finally:
            hub.is_open.set()
    assert contents(snapshot(tmp_path / "host")) == FILES, host.result().stderr
    assert not list(tmp_path.glob("registry/*/blobs/*.incomplete"))


@pytest.mark.slow
def test_download_list_and_clear(hub, registry, tmp_path):
    assert "has downloaded no model" in fork_command("list").stdout
    assert download(tmp_path / "host", "--ignore-weights", model=f" https://huggingface.co/{REPO}/").returncode == 0
    assert set(FILES) - set(contents(snapshot(tmp_path / "host"))) == {"model.safetensors"}
    entry = {"model_name": REPO, "commit": COMMIT, "bytes": 13, "total_bytes": 4_800_013}
    assert json.loads(fork_command("list", "--json").stdout) == {"models": [entry]}
    assert download(tmp_path / "other", "--registry-only").stdout == f"{COMMIT}\n"
    assert not (tmp_path / "other").exists()

    hub.status = 503
    (snapshot(tmp_path / "registry") / "model.safetensors").write_text("damaged " * 600_000)
    assert "model.safetensors is not the file that the Hub lists" in download(tmp_path / "host").stderr
    assert "model.safetensors" not in contents(snapshot(tmp_path / "host"))
    assert fork_command("clear", REPO).returncode == 0
    assert "has not downloaded" in fork_command("clear", REPO).stderr
    assert not snapshot(tmp_path / "registry").exists() and snapshot(tmp_path / "host").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, options, cause",
    [
        ("org/other", [], "has no such model"),
        (REPO, ["-r", "v2"], "has no revision v2"),
        (REPO, ["-r", "../../x"], "is not a branch"),
        ("../x", [], "is not the name of a Hub model"),
    ],
)
def test_a_bad_request_names_its_cause(model, options, cause, hub, registry, tmp_path):
    result = download(tmp_path / "host", *options, model=model)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr


@pytest.mark.slow
def test_only_listed_files_are_served_and_only_with_the_token(hub, start_registry, tmp_path):
    token = {"MX_AUTH_TOKEN": "secret"}
    env = {"MX_SERVER_ADDRESS": start_registry(env=token).address}
    assert "UNAUTHENTICATED" in download(tmp_path / "host", env=env).stderr
    assert download(tmp_path / "host", env=env | token).returncode == 0
    settings = mx.Settings(server_address=env["MX_SERVER_ADDRESS"], auth_token="secret")
    with contextlib.closing(for_commands(settings)) as connection:
        for path in ("../../refs/main", "/etc/hostname"):
            request = pb.ModelFilesRequest(model_name=REPO, file_selector=pb.ModelFileSelector(paths=[path]))
            with pytest.raises(RegistryError, match="NOT_FOUND"):
                list(connection.stream_models("StreamModelFiles", request))


@pytest.mark.slow
def test_a_new_commit_leaves_the_weights_of_the_last_untouched(hub, registry, tmp_path):
    download(tmp_path / "cache")
    before = (snapshot(tmp_path / "cache") / "model.safetensors").stat().st_ctime_ns
    hub.commit = "cd" * 20
    (hub.folder / "README.md").write_text("more words")
    new = snapshot(tmp_path / "cache").with_name(hub.commit)
    assert download(tmp_path / "cache").stdout == f"{new}\n"
    assert contents(new) == FILES | {"README.md": "more words"}
    assert (new / "model.safetensors").stat().st_ctime_ns == before
