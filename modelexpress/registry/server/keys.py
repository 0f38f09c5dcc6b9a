"""The registry's side of proto/access.proto."""

import secrets

from modelexpress.access import keys, tokens
from modelexpress.registry.stores.contract import Store
from modelexpress.settings import Settings
from modelexpress.wire import access_pb2 as pb


class KeyService:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._secret = secrets.token_bytes(32)

    async def GetKeys(self, request: pb.KeysRequest, context: object) -> pb.Keys:
        # Keys open every source, so a registry that anyone can call must have none.
        if not (self._settings.accounts or tokens.is_service_account(self._settings)):
            return pb.Keys()
        # Offering the last one that we saw puts it back in a store that has lost its data.
        self._secret = await self._store.secret(self._secret)
        digests = map(keys.token_digest, tokens.tokens(self._settings))
        return pb.Keys(keys=keys.for_time(self._secret, self._store.now()), token_digests=digests)
