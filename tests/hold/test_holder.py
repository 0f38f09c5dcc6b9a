"""A real holder process, with sources and targets that have no engine."""

import dataclasses
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import urllib.request

import pytest
import torch

import modelexpress as mx
from modelexpress.errors import LoadError, SettingsError, SourceError
from modelexpress.hold.folder import Folder
from modelexpress.refit.names import Publication
from modelexpress.settings import values
from modelexpress.transport.file import MAGIC, _open
from modelexpress.wire import peer_pb2
from tests.support.processes import ROOT, fork_command, free_port, wait_until
from tests.support.workers import IDENTITY, held, random_weights, same

ID = IDENTITY.mx_source_id


def revision(name, **fields):
    return dataclasses.replace(IDENTITY, revision=name, **fields)


@pytest.fixture
def share(new_peer):
    def share(seed=1, identity=IDENTITY, ranks=(0,), megabytes=6):
        peer = new_peer()
        for rank in ranks:
            peer.share(identity, rank, random_weights(seed + rank, megabytes))
        return peer

    return share


def load(seed=1, identity=IDENTITY, rank=0, megabytes=6, **settings):
    with mx.Peer(mx.Settings(**settings)) as peer:
        report = peer.load(identity, rank, weights := random_weights(0, megabytes))
    assert same(weights, random_weights(seed + rank, megabytes))
    return report


def restart(holder, start_holder, *arguments, **options):
    holder.kill()
    wait_until(lambda: not held())
    return start_holder(*arguments, **options)


@pytest.mark.parametrize("transport, used", [("auto", "file"), ("tcp", "tcp")])
@pytest.mark.slow
def test_every_rank_outlives_its_replica_and_the_holders_own_death(share, start_holder, transport, used):
    identity = revision("r1", tensor_parallel_size=2)
    source, holder = share(1, identity, ranks=(0, 1)), start_holder()
    wait_until(lambda: len(held()) == 2)
    source.close()
    restart(holder, start_holder)
    wait_until(lambda: len(held()) == 2)
    assert [load(1, identity, rank, transport=transport).transport for rank in (0, 1)] == [used, used]


def test_a_holder_on_this_host_spares_the_replicas_their_readers(share, start_holder):
    for _ in range(3):
        share(megabytes=24)
    start_holder()
    wait_until(held)
    report = load(megabytes=24)
    assert (report.transport, len(report.bytes_by_source)) == ("file", 1)
    listed = json.loads(fork_command("sources", "--json").stdout)["sources"][0]
    assert (listed["replicas"], listed["holders"]) == (3, 1)
    assert "3 whole replica(s), 1 holder(s)" in fork_command("sources").stdout


def test_a_target_that_cannot_see_the_folder_reads_over_tcp(share, start_holder, monkeypatch, caplog):
    source, _ = share(), start_holder()
    wait_until(held)
    source.close()
    elsewhere = peer_pb2.FileOffer(path=b"/not/mounted", nonce=bytes(16))
    monkeypatch.setattr("modelexpress.transport.file._open", lambda offer: _open(elsewhere))
    assert load().transport == "tcp"
    assert "Mount the holder's folder here" in caplog.text


@pytest.mark.parametrize("kind", ["other file", "other nonce", "no nonce", "pipe", "folder", "null"])
def test_a_source_cannot_make_a_target_read_any_other_file(kind, tmp_path):
    (tmp_path / "other file").write_bytes(bytes(100))
    (tmp_path / "other nonce").write_bytes(MAGIC + b"x" * 16)
    (tmp_path / "no nonce").write_bytes(MAGIC)
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    path = b"a\0b" if kind == "null" else bytes(tmp_path / kind)
    with pytest.raises(SourceError, match="cannot read"):
        _open(peer_pb2.FileOffer(path=path, nonce=b"" if kind == "no nonce" else bytes(16)))


def test_a_holder_fills_from_another_when_no_replica_is_left(share, start_holder):
    source, first = share(), start_holder()
    wait_until(held)
    source.close()
    start_holder(folder="second")
    wait_until(lambda: len(held()) == 2)
    first.kill()
    assert load().origin == "peer"


def test_it_follows_the_fleet_to_another_manifest(share, start_holder):
    source, holder = share(1), start_holder()
    before = wait_until(holder.copies)
    source.close()
    source = share(2)
    wait_until(lambda: len(copies := holder.copies()) == 1 and copies != before)
    source.close()
    load(2)


@pytest.mark.slow
def test_the_least_recently_used_model_goes_with_all_its_ranks(share, start_holder):
    a, b, c = (revision(name, tensor_parallel_size=2) for name in "abc")
    holder = start_holder("org/model", "--max-bytes", "28MB")
    for count, identity in ((2, a), (4, b)):
        share(1, identity, ranks=(0, 1))
        wait_until(lambda: len(held()) == count)  # noqa: B023
    load(1, a)
    share(1, c, ranks=(0, 1))
    wait_until(lambda: held() == sorted((kept.mx_source_id, rank) for kept in (a, c) for rank in (0, 1)))
    # The replica of b still runs, and must not push another out in its turn.
    wait_until(lambda: "Raise --max-bytes" in holder.log)
    assert holder.log.count("dropping") == 2
    assert sum(path.stat().st_size for path in holder.folder.rglob("*") if path.is_file()) <= 28e6


@pytest.mark.slow
def test_use_is_remembered_over_a_restart_with_a_lower_limit(share, start_holder):
    holder = start_holder()
    for count, name in enumerate("ab", 1):
        with share(1, revision(name)):
            wait_until(lambda: len(held()) == count)  # noqa: B023
    load(1, revision("a"))
    holder = restart(holder, start_holder, "org/model", "--max-bytes", "8MB")
    assert wait_until(held) == [(revision("a").mx_source_id, 0)]
    assert len(holder.copies()) == 1


def test_a_model_that_cannot_fit_whole_costs_no_other_its_place(share, start_holder):
    share()
    holder = start_holder("org/model", "--max-bytes", "20MB")
    wait_until(held)
    share(1, revision("wide", tensor_parallel_size=4))
    wait_until(lambda: "its 4 rank(s) need" in holder.log)
    assert held() == [(ID, 0)]


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.slow
def test_it_keeps_only_the_named_models_and_refits_only_if_asked(share, start_holder, asked):
    old, new = (revision(Publication("run", str(step), step, "ab").revision) for step in (1, 2))
    share(1, dataclasses.replace(IDENTITY, model_name="org/other"))
    source = share(1, old)
    holder = start_holder(" org/model/,org/absent", *["--versions"] * asked)
    wait_until(lambda: "the registry lists no org/absent" in holder.log)
    assert held() == [(old.mx_source_id, 0)] * asked
    source.close()
    share(2, new), share(3)
    wait_until(lambda: held() == sorted([(ID, 0), *[(new.mx_source_id, 0)] * asked]))


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))


def test_a_write_that_fails_leaves_nothing_and_is_tried_again(share, start_holder):
    share()
    holder = start_holder(prepare=limit_file_size)
    wait_until(lambda: "not holding" in holder.log)
    assert not held()
    resource.prlimit(holder.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(held)
    assert [path.name for path in holder.folder.glob("v1/*.partial")] == []


@pytest.mark.slow
def test_a_full_disk_is_used_again_once_it_has_room(share, start_holder, tmp_path):
    (folder := tmp_path / "held").mkdir()
    script = f'mount -t tmpfs -o size=16m none {folder} && fallocate -l 14M {folder}/other && exec "$@"'
    source = share()
    holder = start_holder(command=["unshare", "-rm", "sh", "-c", script, "-", sys.executable, "-m", "modelexpress"])
    wait_until(lambda: "free some of the disk" in holder.log)
    os.unlink(f"/proc/{holder.process.pid}/root{folder}/other")
    wait_until(held)
    source.close()
    assert load().transport == "tcp"  # The folder is mounted only for the holder.


def test_it_reports_metrics_and_ends_on_sigterm(share, start_holder):
    share()
    holder = start_holder(env={"MX_METRICS_PORT": str(port := free_port())})

    def page():
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()

    wait_until(held)
    wait_until(
        lambda: 'mx_holder_copies_total{event="stored"' in page() and "e+06" in page().split("mx_holder_bytes")[3]
    )
    holder.process.terminate()
    holder.process.join(30)
    assert (holder.process.exitcode, held()) == (0, [])


def test_a_folder_of_format_1_opens(start_holder, tmp_path):
    shutil.copytree(ROOT / "tests/data/holder-v1", tmp_path / "held")
    (notes := tmp_path / "held/v1/notes.txt").write_text("the user's own")
    start_holder()
    wait_until(held)
    with mx.Peer() as peer:
        peer.load(IDENTITY, 0, weights := {"w": torch.zeros(64)})
    assert weights["w"].tolist() == list(range(64)) and notes.exists()


def test_a_bad_command_names_the_cause(start_holder, tmp_path):
    start_holder()
    (tmp_path / "file").touch()
    for arguments, cause in [
        ([tmp_path / "held", "m"], "another holder is using"),
        ([tmp_path / "file", "m"], "Give a writable --dir"),
        ([tmp_path / "new", " "], "name at least one model"),
        ([tmp_path / "new", "m", "--max-bytes", "800"], "A plain number counts bytes"),
    ]:
        result = fork_command("hold", "--dir", *arguments)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    with pytest.raises(LoadError):
        load()


@pytest.mark.parametrize("text", ["1.5TB", "1500G", "1500 gb", "1.5e12", "1_500_000MB", "1500000000000"])
def test_a_size_has_many_spellings(text):
    assert (values.size(text), values.size("750Gi")) == (1_500_000_000_000, 750 << 30)


@pytest.mark.parametrize("text", ["1,5TB", "-1G", "0", "80%", "1e30"])
def test_a_size_that_is_unclear_is_refused(text):
    with pytest.raises(SettingsError):
        values.size(text)


def test_it_imports_no_torch():
    check = "import sys, modelexpress.cli.hold; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_by_default_a_fifth_of_the_disk_stays_free_whoever_fills_it(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/data/holder-v1", tmp_path / "folder")
    folder, usage = Folder(tmp_path / "folder", None), shutil.disk_usage(tmp_path)._replace(total=10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=5 * 10**11))
    assert (folder.limit(), folder.over_the_limit()) == (3 * 10**11 + folder.nbytes, [])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10**11))
    assert len(folder.over_the_limit()) == len(folder.copies) > 0
    folder.close()


@pytest.mark.slow
def test_a_copy_that_could_not_be_read_for_a_while_comes_back_without_a_source(share, start_holder):
    source, holder = share(), start_holder()
    wait_until(held)
    source.close()
    (copy,), pid = holder.copies(), holder.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    os.utime(copy / "pieces")
    wait_until(lambda: "is damaged" in holder.log)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    wait_until(lambda: "intact after all" in holder.log and held())
    assert load().origin == "peer"


def test_a_whole_version_stays_until_the_next_is_whole(share, start_holder):
    first, second, third = (
        revision(Publication("run", str(step), step, "ab").revision, tensor_parallel_size=2) for step in (1, 2, 3)
    )
    start_holder("org/model", "--versions")
    for identity, ranks, expected in [
        (first, (0, 1), [(first, 0), (first, 1)]),
        (second, (0,), [(first, 0), (first, 1), (second, 0)]),
        (third, (0, 1), [(third, 0), (third, 1)]),
    ]:
        source = share(1, identity, ranks)
        wait_until(lambda expected=expected: held() == sorted((each.mx_source_id, rank) for each, rank in expected))
        source.close()
