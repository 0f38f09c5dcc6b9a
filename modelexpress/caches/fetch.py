"""Pulls an archive, as a store of one buffer."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from modelexpress import limits, p2p_pb2
from modelexpress.caches.archive import empty
from modelexpress.caches.trust import trust_for
from modelexpress.errors import CacheError, LoadError, SourceError
from modelexpress.identity.source import SourceIdentity
from modelexpress.pieces.store import BufferStore
from modelexpress.pull.find import is_holder_here, living_first, reach
from modelexpress.pull.loop import Pull
from modelexpress.registry import labels
from modelexpress.registry.convert import to_wire
from modelexpress.serve.share import Shard
from modelexpress.serve.worker import Worker

_SIZE_HINT = "bytes"
# Compiling is always possible, so a start waits less for caches than for weights.
PATIENCE_SECONDS = 60
_LISTED, _TRIED = 256, 3

Refs = list[p2p_pb2.SourceInstanceRef]


class Fetched(NamedTuple):
    archive: memoryview | None  # None if it was not needed.
    ref: p2p_pb2.SourceInstanceRef


def shard_of(
    identity: SourceIdentity, archive: BufferStore, notes: Mapping[str, str], hints: Mapping[str, str] | None = None
) -> Shard:
    """What a source offers, for `fetch` to find."""
    hints = {**(hints or {}), _SIZE_HINT: str(len(archive.buffer))}
    return Shard(identity, 0, archive, archive.take_manifest(), hints, notes)


def fetch(
    identity: SourceIdentity,
    worker: Worker,
    choose: Callable[[Refs], Refs],
    is_needed: Callable[[Mapping[str, str]], bool] = lambda hints: True,
) -> Fetched | None:
    """`choose` gives the sources that will do, with the best first. Returns None if there is none."""
    failures: dict[str, str] = {}
    deadline = time.monotonic() + PATIENCE_SECONDS
    for _ in range(_TRIED):
        # Listed anew each time, since a source whose caches grow comes back under another name.
        usable = living_first(choose(listed(identity, worker)), worker.settings)
        if not (ref := next((ref for ref in usable if ref.worker_id not in failures), None)):
            break
        try:
            return Fetched(_pull(identity, ref.worker_id, worker, deadline, is_needed), ref)
        except LoadError:
            raise CacheError(f"they did not arrive within {PATIENCE_SECONDS} s") from None
        except SourceError as error:
            failures[ref.worker_id] = str(error)
    if failures:
        raise CacheError("; ".join(f"source {name}: {why}" for name, why in failures.items()))
    return None


def slots_of(ref: p2p_pb2.SourceInstanceRef) -> list[str]:
    return ref.topology.get(labels.SLOTS, "").split()


def listed(identity: SourceIdentity, worker: Worker) -> Refs:
    """A holder on this host comes first. Otherwise targets choose alike, so that they can relay to each other."""
    request = p2p_pb2.ListSourcesRequest(
        identity=to_wire(identity), status_filter=p2p_pb2.SOURCE_STATUS_READY, limit=_LISTED
    )
    refs = worker.registry.call("ListSources", request).instances
    return sorted(refs, key=lambda ref: (not is_holder_here(ref), ref.worker_id))


def _pull(
    identity: SourceIdentity,
    worker_id: str,
    worker: Worker,
    deadline: float,
    is_needed: Callable[[Mapping[str, str]], bool],
) -> memoryview | None:
    trust = trust_for(identity, worker)
    source = reach(worker.registry, identity, 0, worker_id, trust)
    if not is_needed(hints := dict(source.description.hints)):
        return None
    size = hints.get(_SIZE_HINT, "")
    if not (size.isascii() and size.isdigit() and len(size) < 20 and int(size)):
        raise SourceError("it does not say how large its archive is")
    limits.check("the size of its archive", int(size), limits.CACHE_BYTES, SourceError)
    archive, failures = empty(int(size)), dict[str, str]()
    source.check_layout(archive)
    shard = Shard(identity, 0, archive, source.manifest, hints)
    trust = trust.with_settings(transfer_timeout=deadline - time.monotonic())
    complete, relay = Pull(shard, [source], {}, failures, worker, trust).run()
    if relay:
        relay.withdraw()
    if not complete:
        raise SourceError(failures.get(worker_id, "it did not send all of its archive"))
    return archive.buffer
