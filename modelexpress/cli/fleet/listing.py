"""What the registry knows of a fleet, in the form that `modelexpress sources --json` prints."""

import contextlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import IdentityError
from modelexpress.identity.source import MODEL_CODE, SMALL_FILES, SourceIdentity
from modelexpress.identity.topology import expected_ranks
from modelexpress.registry import labels
from modelexpress.registry.client import catalog
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.convert import from_wire
from modelexpress.wire.swarm_pb2 import LoadStatus, OverviewRequest, RecordName

ARCHIVES = {
    pb.MX_SOURCE_TYPE_TORCH_COMPILE_CACHE: "compile caches",
    pb.MX_SOURCE_TYPE_TRITON_CACHE: "compile caches",
    pb.MX_SOURCE_TYPE_LORA: "an adapter",
    SMALL_FILES: "small files",
    MODEL_CODE: "its code",
}

Json = dict[str, Any]


def describe_fleet(registry: Connection, wanted: str) -> list[Json]:
    """One entry for each id that is served or being loaded. `wanted` is an id, a family id or a part of a name."""

    def matches(item: pb.SourceInstanceRef | LoadStatus) -> bool:
        family = item.topology.get(labels.FAMILY) if isinstance(item, pb.SourceInstanceRef) else None
        return wanted.lower() in (item.mx_source_id, family) or wanted.lower() in item.model_name.lower()

    listed = catalog.listed(registry, status_filter=pb.SOURCE_STATUS_READY)
    served = {source_id: refs for source_id, refs in listed.items() if matches(refs[0])}
    identities, all_loads = _overview(registry, [refs[0] for refs in served.values()])
    loads = defaultdict(list)
    for load in sorted(filter(matches, all_loads), key=lambda load: (load.replica, load.rank)):
        loads[load.mx_source_id].append(load)
    found = [
        _describe(source_id, identities.get(source_id), served.get(source_id, ()), loads.get(source_id, ()))
        for source_id in identities.keys() | loads.keys()
    ]
    return sorted(found, key=lambda source: (source["model_name"], source["mx_source_id"]))


def _overview(
    registry: Connection, refs: Sequence[pb.SourceInstanceRef]
) -> tuple[dict[str, SourceIdentity], Sequence[LoadStatus]]:
    names = [RecordName(mx_source_id=ref.mx_source_id, rank=ref.worker_rank, worker_id=ref.worker_id) for ref in refs]
    overview = registry.call_swarm("Overview", OverviewRequest(records=names))
    if overview is None:
        return {ref.mx_source_id: found for ref in refs if (found := catalog.identity_of(registry, ref))}, ()
    identities = {}
    for ref, data in zip(refs, overview.identities, strict=True):
        with contextlib.suppress(IdentityError):  # Its record has gone meanwhile.
            identities[ref.mx_source_id] = from_wire(pb.SourceIdentity.FromString(data))
    return identities, overview.loads


def _describe(
    source_id: str, identity: SourceIdentity | None, refs: Sequence[pb.SourceInstanceRef], loads: Sequence[LoadStatus]
) -> Json:
    """In a cold start no worker has published the identity yet."""
    shards: defaultdict[int, Json] = defaultdict(lambda: {"workers": [], "readers": []})
    for ref in sorted(refs, key=lambda ref: ref.worker_id):
        shards[ref.worker_rank]["workers"].append(_worker(ref.worker_id, dict(ref.topology)))
    for load in loads:
        if load.state == load.PULLING:
            progress = round(load.bytes / max(load.total_bytes, 1), 3)
            reader = {"worker_id": load.name, "progress": progress, "upstreams": sorted(load.upstreams)}
            shards[load.rank]["readers"].append(reader)
    ranks = [] if not identity else [0] if identity.mx_source_type in ARCHIVES else expected_ranks(identity)
    copies = {
        rank: [worker["is_holder"] for worker in shards[rank]["workers"]] if rank in shards else [] for rank in ranks
    }
    return {
        "mx_source_id": source_id,
        "model_name": identity.model_name if identity else loads[0].model_name,
        "family_id": next(filter(None, (ref.topology.get(labels.FAMILY) for ref in refs)), None),
        "replicas": min((held.count(False) for held in copies.values()), default=0),
        "holders": min((held.count(True) for held in copies.values()), default=0),
        "missing_ranks": [rank for rank, held in copies.items() if not held],
        "shards": [{"rank": rank, **shard} for rank, shard in sorted(shards.items())],
        "loads": [_load(load) for load in loads],
        "identity": identity.to_dict() if identity else None,
    }


def _worker(worker_id: str, notes: Mapping[str, str]) -> Json:
    """Any client may have written these labels, so each may be missing or malformed."""
    since, sources = _number(notes.get(labels.SINCE)), {}
    with contextlib.suppress(ValueError, AttributeError, TypeError, OverflowError, RecursionError):
        if labels.SOURCES in notes:
            sources = {name: int(nbytes) for name, nbytes in json.loads(notes[labels.SOURCES]).items()}
    return {
        "worker_id": worker_id,
        "address": notes.get(labels.ENDPOINT, ""),
        "version": notes.get(labels.VERSION, ""),
        "age_seconds": None if since is None else round(time.time() - since, 3),
        "is_holder": labels.HOLDER in notes,
        "origin": notes.get(labels.ORIGIN, ""),
        "reason": notes.get(labels.REASON, ""),
        "load_seconds": _number(notes.get(labels.SECONDS)),
        "bytes_by_source": sources,
        "replica": notes.get(labels.REPLICA, ""),
        "experts": notes.get(labels.EXPERTS, ""),
        "experts_move": labels.MOVES in notes,
    }


def _number(text: str | None) -> float | None:
    try:
        return number if text and math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def _load(load: LoadStatus) -> Json:
    return {
        "name": load.name,
        "replica": load.replica,
        "rank": load.rank,
        "address": load.address,
        "version": load.version,
        "state": catalog.STATES.get(load.state, ""),
        "seconds": round(load.seconds, 1),
        "bytes": load.bytes,
        "total_bytes": load.total_bytes or None,
        "seconds_left": round(load.seconds_left, 1) or None,
        "upstreams": list(load.upstreams),
        "text": catalog.progress_text(load),
    }
