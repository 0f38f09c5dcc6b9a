"""Two checkpoints share a revision only on evidence that they are the same bytes, however they were put there."""

import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import modelexpress as mx
from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint import hub as records
from modelexpress.identity.checkpoint.revision import revision_of
from modelexpress.identity.checkpoint.seal import write_seal
from tests.support import hub
from tests.support.processes import wait_until

FILE = "model.safetensors"
IMAGE_TIME = 315_532_800


def make(folder, edited_rows=()):
    folder.mkdir(parents=True)
    embeddings = torch.arange(4096 * 128).view(4096, 128).float()
    embeddings[list(edited_rows)] += 1
    save_file({"embeddings": embeddings}, folder / FILE)
    return folder


def revision(folder):
    return revision_of(str(folder))


def fix_times(folder):
    for path in folder.rglob("*"):
        os.utime(path, (IMAGE_TIME, IMAGE_TIME), follow_symlinks=False)
    return folder


def let_the_clock_of_files_move(folder, seconds=0):
    def now():
        with tempfile.TemporaryFile(dir=folder) as file:
            return os.fstat(file.fileno()).st_ctime_ns

    start = now()
    wait_until(lambda: now() > start + seconds * 1e9)


def rewrite(path, source, keep_time=True):
    # No user edits a file in the same tick of the kernel's clock in which it arrived.
    let_the_clock_of_files_move(path.parent.parent)
    before = path.stat()
    path.write_bytes(source.read_bytes())
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def unpacked(folder, to):
    with tarfile.open(to.with_suffix(".tar"), "w") as archive:
        archive.add(folder, to.name)
    with tarfile.open(to.with_suffix(".tar")) as archive:
        archive.extractall(to.parent, filter="data")
    return to


def copied(folder, to, *options):
    subprocess.run(["cp", "--recursive", *options, folder, to], check=True)
    return to


PLACINGS = {
    "left alone": lambda folder, to: folder,
    "copied": copied,
    "copied with times": lambda folder, to: copied(folder, to, "--archive"),
    "copied through links": lambda folder, to: copied(folder, to, "--dereference"),
    "unpacked": unpacked,
    "in an image": lambda folder, to: fix_times(copied(folder, to)),
    "symlinked": lambda folder, to: copied(folder, to, "--symbolic-link"),
}


def downloaded(original, to, where):
    with hub.serving(original) as download:
        return download(**{where: to})


def sealed(original, to):
    write_seal(shutil.copytree(original, to))
    return to


ORIGINS = {
    "plain": shutil.copytree,
    "sealed": sealed,
    "local dir": lambda original, to: downloaded(original, to, "local_dir"),
    "cache": lambda original, to: downloaded(original, to, "cache_dir"),
}


def named(folder):
    """None if it gets no revision, and so reads storage."""
    try:
        return revision(folder)
    except IdentityError:
        return None


@settings(max_examples=150)
@given(
    origin=st.sampled_from(list(ORIGINS)),
    placings=st.tuples(*[st.sampled_from(list(PLACINGS))] * 2),
    row=st.integers(0, 4095),
    keep_time=st.booleans(),
    edited_after_placing=st.booleans(),
)
@pytest.mark.slow
def test_no_pair_that_differs_shares_a_revision(origin, placings, row, keep_time, edited_after_placing):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        original, edited = fix_times(make(root / "original")), make(root / "edited", [row]) / FILE
        inside = ORIGINS[origin](original, root / "origin0").relative_to(root / "origin0")
        second = ORIGINS[origin](original, root / "origin1")
        if not edited_after_placing:
            rewrite(second / FILE, edited, keep_time)
        first, second = (PLACINGS[placings[n]](root / f"origin{n}", root / f"placed{n}") / inside for n in range(2))
        unedited = {named(first)}
        if edited_after_placing:
            unedited.add(named(second))
            rewrite(second / FILE, edited, keep_time)
        assert None not in unedited and named(second) not in unedited


def test_fine_tunes_with_an_images_fixed_times_differ_and_the_log_says_how_to_share(tmp_path, registry, new_peer):
    first = fix_times(make(tmp_path / "a b" / "model", [100, 900, 2000]))
    second = fix_times(make(tmp_path / "c" / "model", [101, 901, 2001]))
    ours, theirs = (mx.SourceIdentity(model_name="model", revision=revision(folder)) for folder in (first, second))
    new_peer().share(theirs, 0, {})
    with pytest.raises(mx.LoadError, match=f"no source has this id.*modelexpress seal '{first}'"):
        new_peer().load(ours, 0, {})


def test_two_downloads_of_one_commit_match_until_one_is_edited(tmp_path):
    with hub.serving(make(tmp_path / "hub")) as download:
        first, second = (download(local_dir=tmp_path / pod / "model") for pod in "ab")
        download(local_dir=second)  # As when a pod restarts.
        assert revision(first) == revision(second) == hub.COMMIT
        rewrite(second / FILE, make(tmp_path / "edited", [7]) / FILE)
        assert revision(second).startswith("files-")


def test_an_older_file_put_over_a_download_is_seen_though_the_client_renews_its_record(tmp_path):
    with hub.serving(make(tmp_path / "hub")) as download:
        folder = download(local_dir=tmp_path / "model")
        shutil.copy2(fix_times(make(tmp_path / "edited", [7])) / FILE, folder)
        download(local_dir=folder)
    assert (folder / FILE).read_bytes() != (tmp_path / "hub" / FILE).read_bytes()
    assert revision(folder).startswith("files-")


@pytest.mark.parametrize("where", ["local_dir", "cache_dir"])
def test_a_large_download_is_not_hashed_and_a_small_copy_is(tmp_path, monkeypatch, where):
    folder = downloaded(make(tmp_path / "hub"), tmp_path / "first", where)
    let_the_clock_of_files_move(tmp_path)
    copy = copied(tmp_path / "first", tmp_path / "copy", "--archive") / folder.relative_to(tmp_path / "first")
    assert revision(copy) == hub.COMMIT
    monkeypatch.setattr(records, "_WORTH_HASHING", 0)
    assert revision(copy).startswith("files-")
    # On a coarse clock, a cache that the client has filled within one tick looks like a copy.
    was_moved = (stat := (folder / FILE).stat()).st_ctime_ns > stat.st_mtime_ns
    assert (revision(folder) == hub.COMMIT) == (was_moved or where == "local_dir")


@pytest.mark.parametrize("how", ["linked over it", "given its records"])
def test_an_older_fine_tune_does_not_take_a_downloads_commit(tmp_path, monkeypatch, how):
    monkeypatch.setattr(records, "_RECORDED_WITHIN_SECONDS", 0.05)
    tuned = make(tmp_path / "tuned", [7])
    if how == "given its records":
        let_the_clock_of_files_move(tmp_path, seconds=0.1)
    base = downloaded(make(tmp_path / "hub"), tmp_path / "base", "local_dir")
    if how == "linked over it":
        (base / FILE).unlink()
        (base / FILE).symlink_to(tuned / FILE)
    else:
        shutil.copytree(base / ".cache", tuned / ".cache")
    assert revision(base if how == "linked over it" else tuned).startswith("files-")


@pytest.mark.parametrize("where", ["local_dir", "cache_dir"])
def test_a_part_of_a_commit_is_not_the_commit(tmp_path, where):
    names, served = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)], make(tmp_path / "hub")
    for row, name in enumerate([*names, "ema.safetensors"]):
        shutil.move(make(tmp_path / name, [row]) / FILE, served / name)
    with hub.serving(served) as download:
        choices = [names, names[:1], ["ema.safetensors"]]
        revisions = [revision(download(choice, **{where: tmp_path / str(n)})) for n, choice in enumerate(choices)]
    assert revisions[0] == hub.COMMIT and len(set(revisions)) == 3


def test_downloads_of_other_files_of_one_commit_differ(tmp_path):
    served = make(tmp_path / "hub")
    shutil.copy(make(tmp_path / "other", [7]) / FILE, served / "ema.safetensors")
    with hub.serving(served) as download:
        choices = [[FILE], ["ema.safetensors"], None]
        folders = [download(names, local_dir=tmp_path / str(n)) for n, names in enumerate(choices)]
    assert len(set(map(revision, folders))) == 3 and all(revision(each).startswith(hub.COMMIT) for each in folders)
    (folders[2] / "ema.safetensors").unlink()
    shutil.copy(served / "ema.safetensors", folders[0])
    assert revision(folders[2]).startswith("files-") and revision(folders[0]).startswith("files-")


@pytest.mark.parametrize("edit", ["through the link", "replaced", "added", "linked again by a later commit"])
def test_an_edited_cache_no_longer_has_its_commit(tmp_path, edit):
    cache, commit, edited = tmp_path / "cache", hub.COMMIT, make(tmp_path / "edited", [7]) / FILE
    assert revision_of(hub.REPO, commit=commit, hub_cache=str(cache)) == commit
    snapshot = downloaded(make(tmp_path / "hub"), cache, "cache_dir")
    assert revision(snapshot) == revision_of(hub.REPO, commit=commit, hub_cache=str(cache)) == commit
    if edit == "replaced":
        edited.replace(snapshot / FILE)
    elif edit == "added":
        edited.replace(snapshot / "more.safetensors")
    else:
        rewrite(snapshot / FILE, edited)
    if edit == "linked again by a later commit":
        with hub.serving(tmp_path / "hub", commit := "cd" * 20) as download:
            snapshot = download(cache_dir=cache)
    assert revision(snapshot) == revision_of(hub.REPO, commit=commit, hub_cache=str(cache)) != commit


def test_made_up_change_times_are_no_evidence(tmp_path, monkeypatch):
    """A stand-in for a read-only image, which reports a file's modification time as its change time."""
    first, second = make(tmp_path / "a"), make(tmp_path / "b")
    sealed = write_seal(second).revision
    real_stat = Path.stat

    def stat(path, **options):
        found = real_stat(path, **options)
        times = {
            f"st_{kind}time{unit}": IMAGE_TIME * 10**zeros for kind in "amc" for unit, zeros in [("", 0), ("_ns", 9)]
        }
        return os.stat_result((found.st_mode, 1, *found[2:]), times)

    monkeypatch.setattr(Path, "stat", stat)
    with pytest.raises(IdentityError, match=f"no real change times.*modelexpress seal {first}"):
        revision(first)
    assert revision(second) == sealed
    shutil.copyfile(make(tmp_path / "edited", [7]) / FILE, second / FILE)
    with pytest.raises(IdentityError, match="has changed since it was sealed"):
        revision(second)
