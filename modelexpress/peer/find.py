"""Finds the live sources of one shard."""

import time
from concurrent.futures import FIRST_COMPLETED, wait

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import LoadError, RegistryError, SourceError
from modelexpress.identity.revision import advice
from modelexpress.identity.source import SourceIdentity
from modelexpress.peer.source import Source
from modelexpress.peer.threads import DaemonExecutor
from modelexpress.registry.client import Connection
from modelexpress.registry.convert import to_wire
from modelexpress.settings import Settings
from modelexpress.weights.weights import Weights

_MOST_ASKED = 16
_STRAGGLER_SECONDS = 0.05


def find_sources(registry: Connection, identity: SourceIdentity, rank: int, settings: Settings) -> list[Source]:
    request = pb.ListSourcesRequest(
        identity=to_wire(identity), status_filter=pb.SOURCE_STATUS_READY, worker_rank_filter=rank
    )
    listed = [
        ref for ref in registry.call("ListSources", request, registry.patience).instances if ref.worker_rank == rank
    ]
    if not listed:
        raise LoadError("; ".join(filter(None, ["no source has this id and rank", advice(identity.revision)])))

    def reach(worker_id: str) -> Source:
        record = registry.call(
            "GetMetadata", pb.GetMetadataRequest(mx_source_id=identity.mx_source_id, worker_id=worker_id)
        )
        source = Source(worker_id, record.worker.worker_grpc_endpoint, settings)
        # The registry is only a directory: the source's own word decides.
        if (source.description.mx_source_id, source.description.rank) != (identity.mx_source_id, rank):
            raise SourceError("it holds another shard than its record says")
        return source

    asked = {DaemonExecutor().submit(reach, ref.worker_id): ref.worker_id for ref in listed[:_MOST_ASKED]}
    sources: list[Source] = []
    failures = []
    deadline: float | None = None
    while asked:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        done, _ = wait(asked, timeout, FIRST_COMPLETED)
        if not done:
            break
        for future in done:
            worker_id = asked.pop(future)
            try:
                sources.append(future.result())
                deadline = deadline or time.monotonic() + _STRAGGLER_SECONDS
            except (SourceError, RegistryError) as error:
                failures.append(f"source {worker_id}: {error}")
    if not sources:
        raise all_failed(failures)
    return sources


def with_same_layout(sources: list[Source], weights: Weights) -> list[Source]:
    kept, failures = [], []
    for source in sources:
        try:
            source.check_layout(weights)
            kept.append(source)
        except SourceError as error:
            failures.append(f"{source}: {error}")
    if not kept:
        raise all_failed(failures)
    return kept


def all_failed(failures: list[str]) -> LoadError:
    more = f"; and {len(failures) - 3} more" if len(failures) > 3 else ""
    return LoadError("; ".join(failures[:3]) + more)
