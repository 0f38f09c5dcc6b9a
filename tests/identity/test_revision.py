import json
import os
import shutil
from pathlib import Path

import pytest

from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint.revision import model_name, revision_of
from modelexpress.identity.checkpoint.seal import SEAL_NAME, write_seal
from tests.support.processes import ROOT, fork_command

LONG_AGO = 1_700_000_000_123_456_789
COMMIT = "ab" * 20


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, ns=(LONG_AGO, LONG_AGO))


def edit(path, offset, *, keep_time=False):
    before = path.stat().st_mtime_ns
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff")
    if keep_time:
        os.utime(path, ns=(before, before))


def plain_copy(folder, to):
    shutil.copytree(folder, to, copy_function=shutil.copyfile)
    for path in to.iterdir():
        os.utime(path, (1_710_000_000, 1_710_000_000))
    return to


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "a" / "model"
    for shard in (1, 2):
        write(folder / f"model-{shard}.safetensors", (10_000).to_bytes(8, "little") + bytes([shard]) * (4 << 20))
    write(folder / "model.safetensors.index.json", b"{}")
    write(folder / "config.json", b"{}")
    return folder


def revision(folder, **options):
    return revision_of(str(folder), **options)


def test_another_mount_point_matches(checkpoint, tmp_path):
    (tmp_path / "b").symlink_to(checkpoint.parent)
    moved = tmp_path / "b" / "model"
    assert (model_name(f"{moved}/"), revision(moved)) == ("model", revision(checkpoint))


def test_a_fingerprint_reads_only_headers_and_a_sample(checkpoint):
    before = bytes_read()
    revision(checkpoint)
    assert bytes_read() - before < 500_000


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: edit(folder / "model-1.safetensors", 100_000, keep_time=True),
        lambda folder: edit(folder / "model-1.safetensors", 9000, keep_time=True),
        lambda folder: edit(folder / "model-1.safetensors", 4 << 20, keep_time=True),
        lambda folder: edit(folder / "model.safetensors.index.json", 0, keep_time=True),
        lambda folder: write(folder / "2_Dense" / "model.safetensors", b"more"),
        lambda folder: (folder / "model-2.safetensors").unlink(),
    ],
    ids=["anywhere", "header", "sample", "index", "added", "removed"],
)
def test_an_edit_changes_the_fingerprint(checkpoint, change):
    before = revision(checkpoint)
    change(checkpoint)
    assert revision(checkpoint) != before


def test_two_edits_in_quick_succession_differ(checkpoint):
    edit(checkpoint / "model-1.safetensors", 100_000)
    first = revision(checkpoint)
    edit(checkpoint / "model-1.safetensors", 100_001)
    assert revision(checkpoint) != first


def test_files_that_hold_no_weights_are_ignored(checkpoint):
    before = revision(checkpoint)
    for name in ("README.md", "optimizer.pt", ".cache/model.safetensors"):
        write(checkpoint / name, b"x")
    (checkpoint / "loop").symlink_to(checkpoint)
    assert revision(checkpoint) == before


def test_a_plain_copy_matches_only_once_sealed(checkpoint, tmp_path):
    copy = plain_copy(checkpoint, tmp_path / "copy")
    assert revision(copy) != revision(checkpoint)
    assert write_seal(copy).revision == write_seal(checkpoint).revision == revision(copy) == revision(checkpoint)


@pytest.fixture
def without_a_home(tmp_path, monkeypatch):
    """Gives the folder that then remembers digests."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / f"modelexpress-{os.getuid()}"


def test_a_temporary_folder_that_others_can_write_to_remembers_nothing(checkpoint, tmp_path, without_a_home):
    without_a_home.mkdir()
    without_a_home.chmod(0o777)
    sealed = write_seal(checkpoint).revision
    assert revision(plain_copy(checkpoint, tmp_path / "copy")) == sealed and not list(without_a_home.iterdir())


@pytest.mark.parametrize("has_a_home", [True, False])
def test_a_copy_with_new_times_is_hashed_once(checkpoint, tmp_path, request, has_a_home):
    if not has_a_home:
        request.getfixturevalue("without_a_home")
    sealed = write_seal(checkpoint).revision
    copy = plain_copy(checkpoint, tmp_path / "copy")
    reads = []
    for _ in range(2):
        before = bytes_read()
        assert revision(copy) == sealed
        reads.append(bytes_read() - before)
    assert reads[0] > 8 << 20 and reads[1] < 200_000

    edit(copy / "model-1.safetensors", 100_000, keep_time=True)
    with pytest.raises(IdentityError, match=r"model-1\.safetensors has changed"):
        revision(copy)


def test_the_very_files_that_were_sealed_are_not_read_again(checkpoint):
    sealed, before = write_seal(checkpoint).revision, bytes_read()
    assert revision(checkpoint) == sealed and bytes_read() - before < 200_000


def test_a_seal_is_checked_without_a_cache_folder(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/none")
    sealed = write_seal(checkpoint).revision
    assert revision(plain_copy(checkpoint, tmp_path / "copy")) == sealed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: edit(folder / "model-1.safetensors", 100_000), "model-1.safetensors has changed"),
        (
            lambda folder: edit(folder / "model-1.safetensors", 100_000, keep_time=True),
            "model-1.safetensors has changed",
        ),
        (lambda folder: write(folder / "model-1.safetensors", b"short"), "model-1.safetensors has changed"),
        (lambda folder: (folder / "model-2.safetensors").unlink(), "model-2.safetensors is missing"),
        (lambda folder: write(folder / "extra.bin", b"x"), "extra.bin is not in it"),
    ],
)
def test_a_seal_that_no_longer_fits_is_refused(checkpoint, change, cause):
    write_seal(checkpoint)
    change(checkpoint)
    with pytest.raises(IdentityError, match=f"{cause}.*modelexpress seal"):
        revision(checkpoint)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"sha256": "', '"sha256": "0', 1), "sha256"),
        (lambda text: text.replace('"size": 2,', '"size": 3,'), "does not fit"),
        (lambda text: json.dumps({**json.loads(text), "version": 2}), "needs a newer modelexpress"),
    ],
)
def test_a_damaged_seal_is_refused(checkpoint, damage, cause):
    write_seal(checkpoint)
    path = checkpoint / SEAL_NAME
    path.write_text(damage(path.read_text()))
    with pytest.raises(IdentityError, match=cause):
        revision(checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_seal_saved_by_an_editor_still_opens(checkpoint, encoding):
    sealed = write_seal(checkpoint).revision
    path = checkpoint / SEAL_NAME
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert revision(checkpoint) == sealed


def test_a_version_1_seal_opens():
    assert revision(ROOT / "tests/data/seal-v1") == "seal-40933939f2e90e829f413683bc7c1140"


def test_a_folder_with_only_a_seal_has_the_sealed_revision(checkpoint):
    sealed = write_seal(checkpoint).revision
    for path in checkpoint.glob("*.safetensors"):
        path.unlink()
    assert revision(checkpoint) == sealed
    with pytest.raises(IdentityError, match="no weight files"):
        write_seal(checkpoint)
    assert revision(checkpoint) == sealed
    (checkpoint / SEAL_NAME).unlink()
    with pytest.raises(IdentityError, match="neither weight files nor a seal"):
        revision(checkpoint)


def test_a_hub_model_is_named_by_its_commit_and_never_by_a_branch(tmp_path):
    snapshot = tmp_path / "models--org--name" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    assert (model_name(str(snapshot)), revision(snapshot)) == ("org/name", COMMIT)
    assert (model_name("org/name"), revision("org/name", commit=COMMIT)) == ("org/name", COMMIT)
    with pytest.raises(IdentityError, match="a branch can move"):
        revision("org/name", commit="main")


def test_the_override_wins_and_keeps_its_case(checkpoint):
    assert revision(checkpoint, override="v2") == "v2"
    assert revision(checkpoint, override="V2").lower() != "v2"


@pytest.mark.slow
def test_the_seal_command(checkpoint, tmp_path):
    done = fork_command("seal", checkpoint)
    assert done.returncode == 0 and revision(checkpoint) in done.stdout
    failed = fork_command("seal", tmp_path / "nowhere")
    assert failed.returncode == 1 and "is not a folder" in failed.stderr and "Traceback" not in failed.stderr
