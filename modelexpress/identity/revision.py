"""Names a checkpoint and its content, wherever it is kept."""

import functools
import logging
import os
import re
from pathlib import Path

from modelexpress.errors import IdentityError
from modelexpress.identity import hub
from modelexpress.identity.files import fingerprint, holds_weights, list_files
from modelexpress.identity.objects import is_object_uri, object_revision
from modelexpress.identity.seal import SEAL_NAME, check_seal, seal_command
from modelexpress.identity.source import exact

log = logging.getLogger(__name__)

_FINGERPRINT = "files-"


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
    if not os.path.exists(location):
        if not re.fullmatch(hub.COMMIT, commit):
            raise IdentityError(
                f"{location} is not a local path and was not resolved to a Hub commit, and a branch can move. "
                "Pass a commit as the revision, or set MX_MODEL_REVISION."
            )
        # The engine will read whatever the cache already holds, which may have been edited.
        location = str(hub.cached_snapshot(location, commit, hub_cache))
    try:
        return _local_revision(Path(os.path.abspath(location)))
    except OSError as error:
        raise IdentityError(f"cannot read the checkpoint in {location}: {error}") from None


def _local_revision(path: Path) -> str:
    if path.is_file():
        return _very_same_files(path.parent, [path.name], remedy="set MX_MODEL_REVISION")
    names = list_files(path)
    if (snapshot := hub.SNAPSHOT.fullmatch(str(path))) and hub.is_untouched_snapshot(path, names):
        return snapshot["commit"]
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
    _explain_once(folder, remedy)
    return _FINGERPRINT + found


@functools.cache
def _explain_once(folder: Path, remedy: str) -> None:
    log.info("%s matches only replicas that mount these very files. For copies to match too, %s.", folder, remedy)


def has_only_a_seal(location: str) -> bool:
    folder = Path(location)
    return (folder / SEAL_NAME).exists() and not any(map(holds_weights, list_files(folder)))


def advice(revision: str) -> str:
    """What to add to a report that no source has this revision."""
    if not revision.startswith(_FINGERPRINT):
        return ""
    return "copies of a local checkpoint match only after `modelexpress seal DIR`"
