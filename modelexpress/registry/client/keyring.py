"""A worker's side of proto/access.proto: the keys that it has from the registry, as a reader and as a source."""

import contextlib
import hmac
import random
import secrets
import threading
import time
from concurrent.futures import Future, wait

import grpc

from modelexpress.access import keys, tokens
from modelexpress.errors import RegistryError, SettingsError, SourceError, TokenError, UnprovenError
from modelexpress.registry.client.connection import Connection
from modelexpress.settings import Address, Settings
from modelexpress.threads import DaemonExecutor
from modelexpress.wire import access_pb2 as pb
from modelexpress.wire.access_pb2_grpc import GreetingServiceStub

REFRESH_SECONDS = 120
_RETRY_SECONDS = 5
# Any caller can make a source ask the registry, but no more often than this.
_PAUSE_SECONDS = 0.25
_REGISTRY_SECONDS = 5
# A source's caller waits for two seconds.
_SOURCE_WAIT_SECONDS = 1


class Keyring:
    """While the registry is unreachable, the last keys stay in force."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._held = pb.Keys()
        self._former: list[bytes] = []  # A reader may have chosen one of these just before the last refresh.
        self._is_open = False
        self._failure = ""
        self._asked_at = self._due = float("-inf")
        self._lock = threading.Lock()
        self._refreshing: Future[None] | None = None

    def credentials_for(self, channel: grpc.Channel, endpoint: str, timeout: float) -> tokens.Metadata:
        """What to send to the worker on that channel. It must first prove that the registry gave it a key too."""
        if not tokens.is_service_account(self._settings):
            return tokens.credentials(self._settings)
        if self._held.keys:
            self._refresh_if_due(0)
        for is_second_try in (False, True):
            if is_second_try:
                self._refresh(_REGISTRY_SECONDS)
            if self._is_open:
                return ()
            if not (ours := list(self._held.keys)):
                continue
            greeting = pb.Greeting(challenge=secrets.token_bytes(16), key_ids=map(keys.key_id, ours))
            proofs = GreetingServiceStub(channel).Greet(greeting, timeout).proofs
            for key in reversed(ours):
                if keys.proof(key, endpoint, greeting.challenge) in proofs:
                    return tokens.bearer(keys.reader_token(key))
        if self._failure:
            raise UnprovenError(f"we cannot tell whether it is a stranger: {self._failure}")
        if not self._held.keys:
            raise SourceError("our token is a ServiceAccount's, and the registry has no MX_SERVICE_ACCOUNTS")
        raise SourceError("it cannot prove that the registry accepts its token")

    def answer(self, greeting: pb.Greeting, endpoint: str) -> pb.Proofs:
        """Raises RegistryError if we may lack the reader's keys only because the registry is silent."""

        def has_common_key() -> bool:
            return any(keys.key_id(key) in greeting.key_ids for key in self._held.keys)

        self._refresh_if_due(0)
        if not has_common_key():
            is_fresh = self._refresh(_SOURCE_WAIT_SECONDS) and not self._failure
            if not is_fresh and not has_common_key():
                raise RegistryError("it has no current keys, since the registry does not answer it")
        return pb.Proofs(proofs=[keys.proof(key, endpoint, greeting.challenge) for key in self._held.keys])

    def admits(self, token: str) -> bool:
        """For a caller that does not show one of our own tokens."""
        # A worker with a shared token gets keys only once a reader has greeted it.
        if self._held.keys or tokens.is_service_account(self._settings):
            self._refresh_if_due(_SOURCE_WAIT_SECONDS)
        reader_tokens = map(keys.reader_token, [*self._held.keys, *self._former])
        accepted, given = [*map(keys.token_digest, reader_tokens), *self._held.token_digests], keys.token_digest(token)
        return self._is_open or any(hmac.compare_digest(given, digest) for digest in accepted)

    def keep_fresh(self, stopping: threading.Event) -> None:
        """So that a source which nobody has called for hours has current keys when the registry goes down."""
        while not stopping.is_set():
            self._refresh_if_due(0)
            stopping.wait(_RETRY_SECONDS)

    def _refresh_if_due(self, patience: float) -> None:
        if time.monotonic() >= self._due:
            self._refresh(0 if self._failure and self._held.keys else patience)

    def _refresh(self, patience: float) -> bool:
        """Whether it ended in time. Concurrent callers share one request."""
        with self._lock:
            if not self._refreshing or self._refreshing.done():
                self._refreshing = DaemonExecutor().submit(self._fetch)
            refreshing = self._refreshing
        return bool(wait([refreshing], patience).done)

    def _fetch(self) -> None:
        time.sleep(max(0, self._asked_at + _PAUSE_SECONDS - time.monotonic()))
        self._asked_at = time.monotonic()
        try:
            address = Address.parse(self._settings.server_address)
            with contextlib.closing(Connection(address, self._settings, _REGISTRY_SECONDS)) as registry:
                answer = registry.call_keys("GetKeys", pb.KeysRequest(), _REGISTRY_SECONDS)
        except (RegistryError, SettingsError) as error:
            if isinstance(error, TokenError):
                self._held, self._former, self._is_open = pb.Keys(), [], False
            self._failure, self._due = str(error), time.monotonic() + _RETRY_SECONDS
            return
        # Keys that are long out of date may be known to a worker that has been shut out since.
        was_current = time.monotonic() < self._due + 2 * _RETRY_SECONDS and not self._failure
        self._former, self._held = list(self._held.keys) if was_current else [], answer or pb.Keys()
        # NVIDIA's registry reviews tokens but has no keys, and its workers demand nothing of each other.
        self._is_open = answer is None and self._settings.trusted_network and tokens.is_service_account(self._settings)
        self._failure, self._due = "", time.monotonic() + REFRESH_SECONDS * random.uniform(0.5, 1)
