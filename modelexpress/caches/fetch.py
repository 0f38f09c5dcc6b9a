"""Pulls an archive, as a store of one buffer."""

import time
from typing import NamedTuple

from modelexpress import limits, p2p_pb2
from modelexpress.caches.archive import empty
from modelexpress.errors import CacheError, LoadError, SourceError
from modelexpress.identity.source import SourceIdentity
from modelexpress.pull.find import living_first, reach
from modelexpress.pull.loop import Pull
from modelexpress.registry import labels
from modelexpress.registry.convert import to_wire
from modelexpress.serve.share import Shard
from modelexpress.serve.worker import Worker

SIZE_HINT = "bytes"
# Compiling is always possible, so a start waits less for caches than for weights.
PATIENCE_SECONDS = 60
_LISTED, _TRIED = 256, 3


class Fetched(NamedTuple):
    archive: memoryview
    source: str
    slots: list[str]


def fetch(identity: SourceIdentity, slot: str, worker: Worker, *, only_for_slot: bool) -> Fetched | None:
    """None if nobody shares these caches."""
    failures: dict[str, str] = {}
    deadline = time.monotonic() + PATIENCE_SECONDS
    for _ in range(_TRIED):
        # Listed anew each time, since a source whose caches grow comes back under another name.
        untried = [ref for ref in _candidates(identity, slot, worker) if ref.worker_id not in failures]
        if not (ref := next((ref for ref in untried if not only_for_slot or slot in _slots(ref)), None)):
            break
        try:
            return Fetched(_pull(identity, ref.worker_id, worker, deadline), ref.worker_id, _slots(ref))
        except LoadError:
            raise CacheError(f"they did not arrive within {PATIENCE_SECONDS} s") from None
        except SourceError as error:
            failures[ref.worker_id] = str(error)
    if failures:
        raise CacheError("; ".join(f"source {name}: {why}" for name, why in failures.items()))
    return None


def _slots(ref: p2p_pb2.SourceInstanceRef) -> list[str]:
    return ref.topology.get(labels.SLOTS, "").split()


def _candidates(identity: SourceIdentity, slot: str, worker: Worker) -> list[p2p_pb2.SourceInstanceRef]:
    """Hosts that have our slot's files come first. Targets choose alike, so that they can relay to each other."""
    request = p2p_pb2.ListSourcesRequest(
        identity=to_wire(identity), status_filter=p2p_pb2.SOURCE_STATUS_READY, limit=_LISTED
    )
    refs = worker.registry.call("ListSources", request).instances
    return living_first(sorted(refs, key=lambda ref: (slot not in _slots(ref), ref.worker_id)), worker.settings)


def _pull(identity: SourceIdentity, worker_id: str, worker: Worker, deadline: float) -> memoryview:
    # A network that is trusted with weights is not thereby trusted with code.
    trust = worker.trust.with_settings(trusted_network=False)
    source = reach(worker.registry, identity, 0, worker_id, trust)
    size = source.description.hints.get(SIZE_HINT, "")
    if not (size.isascii() and size.isdigit() and len(size) < 20 and int(size)):
        raise SourceError("it does not say how large its archive is")
    limits.check("the size of its archive", int(size), limits.CACHE_BYTES, SourceError)
    archive, failures = empty(int(size)), dict[str, str]()
    source.check_layout(archive)
    shard = Shard(identity, 0, archive, source.manifest, {SIZE_HINT: size})
    trust = trust.with_settings(transfer_timeout=deadline - time.monotonic())
    complete, relay = Pull(shard, [source], {}, failures, worker, trust).run()
    if relay:
        relay.withdraw()
    if not complete:
        raise SourceError(failures.get(worker_id, "it did not send all of its archive"))
    return archive.buffer
