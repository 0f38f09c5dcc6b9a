"""A cache is code, so it may come only from a holder of the token, or from this host."""

from modelexpress.access.hosts import is_loopback
from modelexpress.access.tokens import tokens
from modelexpress.errors import CacheError
from modelexpress.serve.worker import Worker


def require_guard(worker: Worker) -> None:
    """Raises if caches may not move at all. MX_TRUSTED_NETWORK does not open the way for them."""
    settings = worker.settings
    hosts = [worker.registry.address.host, *filter(None, [settings.worker_host])]
    if not (tokens(settings) and worker.trust.registry_demands_token()) and not all(map(is_loopback, hosts)):
        raise CacheError(
            "these files are code, so they leave loopback only with MX_AUTH_TOKEN, set here and on the registry"
        )
