"""Whether a worker that the registry lists may supply us. A source decides what its readers will compute."""

import contextlib
import copy
import threading

from pydantic import SecretStr

from modelexpress import p2p_pb2
from modelexpress.access.hosts import HOW_TO_OPEN, is_this_host
from modelexpress.errors import OutageError, RegistryError, SourceError, TokenError, UnprovenError
from modelexpress.registry.client.connection import Connection
from modelexpress.registry.client.keyring import Keyring
from modelexpress.settings import Address, Settings

_PROBE_SECONDS = 2


class Trust:
    """A worker's settings, and what the registry has told it about other workers. That outlasts an outage."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.keyring = settings, Keyring(settings)
        self._registry_refused_a_stranger = threading.Event()

    def with_settings(self, **changes: object) -> "Trust":
        changed = copy.copy(self)
        changed.settings = self.settings.model_copy(update=changes)
        return changed

    def require(self, host: str) -> None:
        """Called before anything, our token included, is sent to a worker."""
        settings = self.settings
        if settings.trusted_network or is_this_host(host):
            return
        if settings.is_closed:
            raise SourceError(f"it is on another host, which needs a token. {HOW_TO_OPEN}")
        # With TLS a source shows a certificate. Without it, only the registry keeps strangers from being sources.
        try:
            if not settings.tls_dir and not self.registry_demands_token():
                raise SourceError(
                    "it is on another host, and anyone could have listed it, since the registry demands no token. "
                    "Set the token on the registry too, or set MX_TRUSTED_NETWORK=true."
                )
        except RegistryError as error:
            kind = UnprovenError if isinstance(error, OutageError) else SourceError
            raise kind(f"we cannot tell whether a stranger could have listed it: {error}") from None

    def registry_demands_token(self) -> bool:
        """Asks the registry as a stranger would."""
        if not self._registry_refused_a_stranger.is_set():
            stranger = self.settings.model_copy(update={"auth_token": SecretStr(""), "auth_token_path": ""})
            address = Address.parse(stranger.server_address)
            with contextlib.closing(Connection(address, stranger, _PROBE_SECONDS)) as registry:
                try:
                    registry.call("GetMetadata", p2p_pb2.GetMetadataRequest())
                except TokenError:
                    self._registry_refused_a_stranger.set()
        return self._registry_refused_a_stranger.is_set()
