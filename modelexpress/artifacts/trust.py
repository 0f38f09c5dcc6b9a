"""A cache is code, so it may come only from a holder of the token, or from this host."""

import contextlib

from pydantic import SecretStr

from modelexpress import p2p_pb2
from modelexpress.access.tokens import REFUSAL, is_loopback, tokens
from modelexpress.errors import CacheError, RegistryError, SettingsError
from modelexpress.peer.node import Node
from modelexpress.registry.client import Connection
from modelexpress.settings import Address


class Trust:
    def __init__(self, node: Node) -> None:
        """Raises if caches may not move at all."""
        settings, address = node.settings, node.registry.address
        hosts = [address.host, *filter(None, [settings.worker_host])]
        self._is_guarded = bool(tokens(settings)) and _demands_token(node)
        if not self._is_guarded and not all(map(is_loopback, hosts)):
            raise CacheError(
                "these files are code, so they leave loopback only with MX_AUTH_TOKEN, set here and on the registry"
            )

    def admits(self, endpoint: str) -> bool:
        try:
            return self._is_guarded or is_loopback(Address.parse(endpoint).host)
        except SettingsError:
            return False


def _demands_token(node: Node) -> bool:
    """A reader shows its token to a source, and not the reverse. Only the registry keeps strangers from being one."""
    node.registry.call("GetMetadata", request := p2p_pb2.GetMetadataRequest())
    stranger = node.settings.model_copy(update={"auth_token": SecretStr(""), "auth_token_path": ""})
    with contextlib.closing(Connection(node.registry.address, stranger, node.registry.timeout)) as connection:
        try:
            connection.call("GetMetadata", request)
        except RegistryError as error:
            return REFUSAL in str(error)
    return False
