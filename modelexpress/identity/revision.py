"""Names a checkpoint and its content, wherever it is kept."""

import os
import re
from pathlib import Path

from modelexpress.errors import IdentityError
from modelexpress.identity.files import fingerprint, holds_weights, list_files
from modelexpress.identity.objects import is_object_uri, object_revision
from modelexpress.identity.seal import SEAL_NAME, check_seal
from modelexpress.identity.source import exact

_COMMIT = "[0-9a-f]{40}"
_HUB_SNAPSHOT = re.compile(rf".*/models--(?P<repo>[^/]+)/snapshots/(?P<commit>{_COMMIT})")
_FINGERPRINT = "files-"


def model_name(location: str) -> str:
    if is_object_uri(location):
        return location.rstrip("/").rpartition("/")[2]
    if not os.path.exists(location):
        return location
    path = os.path.abspath(location)
    snapshot = _HUB_SNAPSHOT.fullmatch(path)
    return snapshot["repo"].replace("--", "/") if snapshot else os.path.basename(path)


def revision_of(location: str, *, override: str = "", commit: str = "") -> str:
    """`location` is a folder, a file, an object-store URI, or a Hub id that the engine pinned to `commit`."""
    if override:
        return exact(override)
    if is_object_uri(location):
        return object_revision(location)
    if not os.path.exists(location):
        if not re.fullmatch(_COMMIT, commit):
            raise IdentityError(
                f"{location} is not a local path and was not resolved to a Hub commit, and a branch can move. "
                "Pass a commit as the revision, or set MX_MODEL_REVISION."
            )
        return commit
    if snapshot := _HUB_SNAPSHOT.fullmatch(os.path.abspath(location)):
        return snapshot["commit"]
    try:
        return _local_revision(Path(location))
    except OSError as error:
        raise IdentityError(f"cannot read the checkpoint in {location}: {error}") from None


def _local_revision(path: Path) -> str:
    if path.is_file():
        return _FINGERPRINT + fingerprint(path.parent, [path.name])
    names = list_files(path)
    if (path / SEAL_NAME).exists():
        return check_seal(path, names)
    if not any(map(holds_weights, names)):
        raise IdentityError(
            f"{path} holds neither weight files nor a seal. Run `modelexpress seal` on the full checkpoint "
            f"and copy {SEAL_NAME} here, or set MX_MODEL_REVISION."
        )
    return _FINGERPRINT + fingerprint(path, names)


def has_only_a_seal(location: str) -> bool:
    folder = Path(location)
    return (folder / SEAL_NAME).exists() and not any(map(holds_weights, list_files(folder)))


def advice(revision: str) -> str:
    """What to add to a report that no source has this revision."""
    if not revision.startswith(_FINGERPRINT):
        return ""
    return "a copied checkpoint has new file times, and matches only after `modelexpress seal`"
