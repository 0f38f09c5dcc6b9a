"""Names a checkpoint and its content, wherever it is kept."""

import os
import re
from pathlib import Path

from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint import hub
from modelexpress.identity.checkpoint.files import fingerprint, holds_weights, list_files
from modelexpress.identity.checkpoint.objects import is_object_uri, object_revision
from modelexpress.identity.checkpoint.seal import SEAL_NAME, check_seal, seal_command
from modelexpress.identity.source import exact


class _OfTheseFiles(str):
    """A revision that only the very same files have. It carries what would let copies of them match."""

    remedy = ""


def model_name(location: str) -> str:
    if is_object_uri(location):
        return location.rstrip("/").rpartition("/")[2]
    if not os.path.exists(location):
        return location
    path = os.path.abspath(location)
    snapshot = hub.SNAPSHOT.fullmatch(path)
    return snapshot["repo"].replace("--", "/") if snapshot else os.path.basename(path)


def revision_of(location: str, *, override: str = "", commit: str = "", hub_cache: str | None = None) -> str:
    """`location` is a folder, a file, an object-store URI, or a Hub id that the engine pinned to `commit`."""
    if override:
        return exact(override)
    if is_object_uri(location):
        return object_revision(location)
    is_hub_id = not os.path.exists(location)
    if is_hub_id and not re.fullmatch(hub.COMMIT, commit):
        raise IdentityError(
            f"{location} is not a local path and was not resolved to a Hub commit, and a branch can move. "
            "Pass a commit as the revision, or set MX_MODEL_REVISION."
        )
    path = hub.cached_snapshot(location, commit, hub_cache) if is_hub_id else Path(location)
    try:
        # The engine will download what the cache lacks, and read what it already holds, which may have been edited.
        if is_hub_id and hub.is_untouched_snapshot(Path(os.path.abspath(path)), list_files(path)):
            return commit
        return _local_revision(Path(os.path.abspath(path)))
    except OSError as error:
        raise IdentityError(f"cannot read the checkpoint in {path}: {error}") from None


def _local_revision(path: Path) -> str:
    if path.is_file():
        return _very_same_files(path.parent, [path.name], remedy="set MX_MODEL_REVISION")
    names = list_files(path)
    if revision := hub.snapshot_revision(path, names):
        return revision
    # A seal comes before the records of a download, since copies of the folder can match it and cannot match them.
    if (path / SEAL_NAME).exists():
        return check_seal(path, names)
    if not any(map(holds_weights, names)):
        raise IdentityError(
            f"{path} holds neither weight files nor a seal. Run `modelexpress seal` on the full checkpoint "
            f"and copy {SEAL_NAME} here, or set MX_MODEL_REVISION."
        )
    return hub.local_dir_revision(path, names) or _very_same_files(path, names, f"run `{seal_command(path)}`")


def _very_same_files(folder: Path, names: list[str], remedy: str) -> str:
    if not (found := fingerprint(folder, names)):
        raise IdentityError(
            f"nothing shows which bytes {folder} holds, since its file system keeps no real change times. "
            f"To share it, {remedy}, for a read-only image before it is built."
        )
    revision = _OfTheseFiles(f"files-{found}")
    revision.remedy = remedy
    return revision


def names_absent_weights(location: str) -> bool:
    """A seal or a snapshot's commit says which weights are meant, even where their files are not."""
    folder = Path(os.path.abspath(location))
    names_them = (folder / SEAL_NAME).exists() or (hub.SNAPSHOT.fullmatch(str(folder)) and folder.is_dir())
    return bool(names_them) and not any(map(holds_weights, list_files(folder)))


def advice(revision: str) -> str:
    """What to add to a report that no source has this revision."""
    return f"for copies of this checkpoint to match, {revision.remedy}" if isinstance(revision, _OfTheseFiles) else ""
