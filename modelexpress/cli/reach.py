"""Reads a little from a real source, as a load would. A network policy may let the registry through and not that."""

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import SourceError
from modelexpress.pull.peer_client import PeerClient
from modelexpress.refit.names import TRAINER_PREFIX
from modelexpress.registry.client.catalog import endpoint_of
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.client.trust import Trust
from modelexpress.threads import on_each
from modelexpress.transport.nixl.reach import host_label
from modelexpress.transport.tcp.link import read_first_byte

_LISTED, _TRIED = 256, 3


def try_sources(registry: Connection, trust: Trust) -> dict[str, SourceError | None]:
    """What went wrong with each of a few sources, by its address, or nothing. Those on other hosts come first."""
    listing = registry.call("ListSources", pb.ListSourcesRequest(status_filter=pb.SOURCE_STATUS_READY, limit=_LISTED))
    by_host = {
        ref.topology.get("host"): ref for ref in listing.instances if not ref.model_name.startswith(TRAINER_PREFIX)
    }
    refs = [ref for host, ref in by_host.items() if host != host_label()] or list(by_host.values())

    def try_one(ref: pb.SourceInstanceRef) -> tuple[str, SourceError | None]:
        client = PeerClient(ref.worker_id, endpoint_of(registry, ref.mx_source_id, ref.worker_id), trust)
        try:
            with client.lease() as lease:
                if lease.grant.HasField("tcp"):
                    read_first_byte(client.address.host, lease.grant.tcp, trust.settings)
        except SourceError as error:
            return client.endpoint, error
        return client.endpoint, None

    return dict(on_each(try_one, refs[:_TRIED]))
