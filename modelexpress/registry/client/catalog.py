"""What a registry lists, by identity. It needs only upstream's four calls."""

from collections import defaultdict
from typing import Any

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import IdentityError
from modelexpress.identity.difference import difference_text, differences
from modelexpress.identity.source import SourceIdentity
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.convert import from_wire
from modelexpress.text import duration_text, plain, size_text
from modelexpress.wire.swarm_pb2 import LoadStatus

# A near miss is looked for on the way to storage, so only among the workers that were heard from last.
_NEAR_WORKERS, _NEAR_IDENTITIES = 512, 8
STATES = {LoadStatus.WAITING: "waiting", LoadStatus.PULLING: "pulling", LoadStatus.STORAGE: "storage"}


def listed(registry: Connection, **filters: Any) -> dict[str, list[pb.SourceInstanceRef]]:
    """By source id."""
    refs = defaultdict(list)
    for ref in registry.call("ListSources", pb.ListSourcesRequest(**filters)).instances:
        refs[ref.mx_source_id].append(ref)
    return dict(refs)


def endpoint_of(registry: Connection, source_id: str, worker_id: str) -> str:
    """Empty if the record has gone."""
    request = pb.GetMetadataRequest(mx_source_id=source_id, worker_id=worker_id)
    return str(registry.call("GetMetadata", request).worker.worker_grpc_endpoint)


def identity_of(registry: Connection, ref: pb.SourceInstanceRef) -> SourceIdentity | None:
    """None if the record has gone, or has no identity that we can read."""
    request = pb.GetMetadataRequest(mx_source_id=ref.mx_source_id, worker_id=ref.worker_id)
    try:
        return from_wire(registry.call("GetMetadata", request).identity)
    except IdentityError:
        return None


def near_miss(registry: Connection, identity: SourceIdentity) -> str:
    """How the closest identity under which this model is served differs. Empty if there is none."""
    served = listed(
        registry, model_name_filter=identity.model_name, status_filter=pb.SOURCE_STATUS_READY, limit=_NEAR_WORKERS
    )
    if identity.mx_source_id in served:
        return ""
    others = [
        other
        for refs in list(served.values())[:_NEAR_IDENTITIES]
        if (other := identity_of(registry, refs[0])) and other.mx_source_type == identity.mx_source_type
    ]
    if not others:
        return ""
    nearest = min(others, key=lambda other: (len(differences(identity, other)), other.mx_source_id))
    return f"this model is served as {nearest.mx_source_id}, which differs in {difference_text(identity, nearest)}"


def progress_text(load: LoadStatus) -> str:
    """The same words serve a worker's log and `modelexpress sources`."""
    elapsed = duration_text(load.seconds)
    if load.state == load.STORAGE:
        return f"reading storage, about {size_text(load.bytes)} after {elapsed}"
    if load.state == load.PULLING:
        left = f", {duration_text(load.seconds_left)} left" if load.seconds_left else ""
        part = f"{load.bytes / max(load.total_bytes, 1):.0%} of {size_text(load.total_bytes)}"
        return f"pulling from {len(load.upstreams)} worker(s), {part} after {elapsed}{left}"
    return plain(
        f"waiting for {', '.join(load.upstreams)}, {elapsed} so far"
        if load.upstreams
        else f"finding peers, {elapsed} so far"
    )
