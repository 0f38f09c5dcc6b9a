"""Puts a model's small files into the Hub client's cache, from peers. Run as a module: MODEL REVISION."""

import functools
import math
import sys
import time

from modelexpress.caches.archive import unpack_files
from modelexpress.caches.fetch import Fetched, Refs, fetch, listed, slots_of
from modelexpress.caches.trust import require_guard
from modelexpress.errors import FilesError, ModelExpressError
from modelexpress.files.small import identity_for, type_of
from modelexpress.files.snapshot import Snapshot
from modelexpress.identity.source import MODEL_CODE, SMALL_FILES
from modelexpress.registry import labels
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings
from modelexpress.swarm.timing import claim_delay
from modelexpress.wire.swarm_pb2 import OverviewRequest

# A source lists its files just after its load has ended.
_LISTING_SECONDS = 3


def install(worker: Worker, repo: str, revision: str) -> str:
    """Returns what to log. Files that the cache already has are kept."""
    _wait_while_it_is_loaded(worker, repo, revision)
    if not (data := fetch(identity_for(repo, SMALL_FILES), worker, functools.partial(_newest, revision))):
        raise FilesError(f"no source shares revision {revision} of it. Start one replica that can reach the Hub")
    snapshot, files = Snapshot(repo, slots_of(data.ref)[0]), _unpacked(data, SMALL_FILES)
    if worker.settings.artifact_transfer and _newest(snapshot.commit, listed(identity_for(repo, MODEL_CODE), worker)):
        require_guard(worker)
        code = fetch(identity_for(repo, MODEL_CODE), worker, functools.partial(_newest, snapshot.commit))
        files |= _unpacked(code, MODEL_CODE) if code else {}
    # An engine takes a snapshot that has a config to be whole, so that comes last.
    for name in sorted(files, key=lambda name: name == "config.json"):
        if not snapshot.has(name):
            snapshot.add(name, [files[name]], len(files[name]))
    snapshot.point(revision, labels.number(data.ref.topology, labels.DATED))
    said = (
        f"small files installed: model={repo} commit={snapshot.commit} source={data.ref.worker_id} files={len(files)}"
    )
    lacks_code = not any(name.endswith(".py") for name in files) and b'"auto_map"' in bytes(
        files.get("config.json", b"")
    )
    return said + (". Its code travels only with MX_ARTIFACT_TRANSFER=1 on both sides." if lacks_code else "")


def _wait_while_it_is_loaded(worker: Worker, repo: str, revision: str) -> None:
    """In a cold fleet, one replica that can reach the Hub may be reading storage now."""
    started, loaded_at, limit = time.monotonic(), -math.inf, worker.settings.wait_timeout
    while not _newest(revision, listed(identity_for(repo, SMALL_FILES), worker)):
        overview, now = worker.registry.call_swarm("Overview", OverviewRequest()), time.monotonic()
        if overview and any(load.model_name == repo and load.state != load.WAITING for load in overview.loads):
            loaded_at = now
        if now - loaded_at > _LISTING_SECONDS or (limit is not None and now - started > limit):
            return
        time.sleep(max(claim_delay(now - started), 1))


def _newest(revision: str, refs: Refs) -> Refs:
    """The sources of the commit that the branch moved to last. An engine downloads only the files that it needs, so
    those with the most come first."""
    if not (refs := [ref for ref in refs if revision in slots_of(ref)]):
        return []
    commit = slots_of(max(refs, key=lambda ref: labels.number(ref.topology, labels.DATED)))[0]
    of_commit = [ref for ref in refs if slots_of(ref)[0] == commit]
    return sorted(of_commit, key=lambda ref: -labels.number(ref.topology, labels.FILES))


def _unpacked(fetched: Fetched, source_type: int) -> dict[str, memoryview]:
    files = unpack_files(fetched.archive or memoryview(b""))
    for name, content in files.items():
        if type_of(name, content) != source_type:
            raise FilesError(f"source {fetched.ref.worker_id} sent {name[:200]}, which may not travel that way")
    return files


def main() -> None:
    try:
        print(install(Worker(Settings(transport="tcp", metrics_enabled=False)), *sys.argv[1:]))
    except (ModelExpressError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
