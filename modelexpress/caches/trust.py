"""A cache is code, so it may come only from a worker with the token, or from this host."""

from modelexpress import p2p_pb2
from modelexpress.access.hosts import is_loopback
from modelexpress.access.tokens import tokens
from modelexpress.errors import CacheError
from modelexpress.identity.source import SMALL_FILES, SourceIdentity
from modelexpress.registry.client.trust import Trust
from modelexpress.serve.worker import Worker


def is_code(identity: SourceIdentity) -> bool:
    """A type that we do not know counts as code."""
    return identity.mx_source_type not in (p2p_pb2.MX_SOURCE_TYPE_WEIGHTS, p2p_pb2.MX_SOURCE_TYPE_LORA, SMALL_FILES)


def trust_for(identity: SourceIdentity, worker: Worker) -> Trust:
    """A network that is trusted with weights is not thereby trusted with code."""
    return worker.trust.with_settings(trusted_network=False) if is_code(identity) else worker.trust


def require_guard(worker: Worker) -> None:
    """Raises if caches may not move at all. MX_TRUSTED_NETWORK does not open the way for them."""
    settings = worker.settings
    hosts = [worker.registry.address.host, *filter(None, [settings.worker_host])]
    if not (tokens(settings) and worker.trust.registry_demands_token()) and not all(map(is_loopback, hosts)):
        raise CacheError(
            "these files are code, so they leave loopback only with MX_AUTH_TOKEN, set here and on the registry"
        )
