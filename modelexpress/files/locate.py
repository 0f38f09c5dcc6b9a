"""Decides, before an engine reads its config, whether a model's small files must come from peers."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

from modelexpress.files.snapshot import cached_commit, is_hub_id
from modelexpress.identity.checkpoint.files import holds_weights, list_files
from modelexpress.identity.checkpoint.hub import cached_snapshot
from modelexpress.text import plain

log = logging.getLogger(__name__)

_HUB_SECONDS = 5


def locate(model: str, revision: str | None, weights_cache: str | None = None, **variables: str) -> str:
    """What the engine should load in place of `model`: a snapshot's path if the Hub cannot be reached.

    `variables` are settings that the engine was given in another way.
    """
    revision = revision or "main"
    if not is_hub_id(model) or _has_weights(_cached(model, revision), weights_cache) or _hub_answers(model, revision):
        return model
    # In a process of its own, because the engine is about to fork, and gRPC's threads do not survive that.
    command = [sys.executable, "-m", "modelexpress.files.install", model, revision]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | variables)
    if done.returncode:
        cause = plain(done.stderr.strip().rpartition("\n")[2])
        log.warning("the Hub cannot be reached, and peers did not supply the small files of %s: %s", model, cause)
        return model  # The Hub may be back in time for a storage load, which a snapshot's path would rule out.
    log.info("%s", plain(done.stdout.strip()))
    snapshot = _cached(model, revision)
    return str(snapshot) if snapshot and snapshot.is_dir() else model


def _cached(model: str, revision: str) -> Path | None:
    return cached_snapshot(model, commit, None) if (commit := cached_commit(model, revision)) else None


def _has_weights(snapshot: Path | None, weights_cache: str | None) -> bool:
    """Then the cache decides which commit is meant, as it does without us."""
    folders = [snapshot, Path(weights_cache or snapshot.parents[2], *snapshot.parts[-3:])] if snapshot else []
    return any(holds_weights(name) for folder in folders for name in list_files(folder))


def _hub_answers(model: str, revision: str) -> bool:
    """A refusal is an answer too, so peers never supply a model that the Hub denies to this host."""
    try:
        url = huggingface_hub.hf_hub_url(model, "config.json", revision=revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=_HUB_SECONDS)
    except HfHubHTTPError as error:
        return error.response is not None and error.response.status_code in (401, 403, 404)
    except Exception:  # noqa: BLE001  Each release of the client has another HTTP library, with its own errors.
        return False
    return True
