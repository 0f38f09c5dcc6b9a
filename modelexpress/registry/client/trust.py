"""Whether a worker that the registry lists may supply us. A source decides what its readers will compute."""

import contextlib

from pydantic import SecretStr

from modelexpress import p2p_pb2
from modelexpress.access.hosts import HOW_TO_OPEN, is_this_host
from modelexpress.errors import RegistryError, SourceError, TokenError
from modelexpress.registry.client.connection import Connection
from modelexpress.settings import Address, Settings

_PROBE_SECONDS = 2
# The registries that have refused a stranger. Pulls go on while one is down, so each is asked only until it has.
_guarded: set[str] = set()


def require_trusted(host: str, settings: Settings) -> None:
    """Called before anything, our token included, is sent to a worker."""
    if settings.trusted_network or is_this_host(host):
        return
    if settings.is_closed:
        raise SourceError(f"it is on another host, which needs a token. {HOW_TO_OPEN}")
    # With TLS a source shows a certificate. Without it, only the registry keeps strangers from being sources.
    try:
        if not settings.tls_dir and not demands_token(settings):
            raise SourceError(
                "it is on another host, and anyone could have listed it, since the registry demands no token. "
                "Set the token on the registry too, or set MX_TRUSTED_NETWORK=true."
            )
    except RegistryError as error:
        raise SourceError(f"we cannot tell whether a stranger could have listed it: {error}") from None


def demands_token(settings: Settings) -> bool:
    """Asks the registry as a stranger would."""
    if settings.server_address not in _guarded:
        stranger = settings.model_copy(update={"auth_token": SecretStr(""), "auth_token_path": ""})
        address = Address.parse(settings.server_address)
        with contextlib.closing(Connection(address, stranger, _PROBE_SECONDS)) as registry:
            try:
                registry.call("GetMetadata", p2p_pb2.GetMetadataRequest())
            except TokenError:
                _guarded.add(settings.server_address)
    return settings.server_address in _guarded
