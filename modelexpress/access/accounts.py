"""Kubernetes ServiceAccount tokens: what one claims, and what the API server says of it."""

import base64
import http.client
import json
import os
import ssl
import threading
from pathlib import Path
from typing import Any, NamedTuple

from modelexpress.errors import ReviewError, SettingsError
from modelexpress.settings import Address, Settings
from modelexpress.settings.values import ACCOUNT_PREFIX
from modelexpress.text import plain

_LONGEST_TOKEN = 8 << 10
_PATH = "/apis/authentication.k8s.io/v1/tokenreviews"
_TIMEOUT_SECONDS = 1.5  # Below a worker's deadline, so that it hears the cause.
_REMEDIES = {
    401: "The registry's own token is not valid there.",
    403: "Bind the registry's ServiceAccount to the ClusterRole system:auth-delegator.",
}


class Claims(NamedTuple):
    """Nobody has checked the signature, so these can only be grounds to refuse."""

    account: str  # As namespace:name.
    audiences: list[str]
    expires: float


def claims(token: str) -> Claims | None:
    """None unless this has the form of a ServiceAccount token."""
    if len(token) > _LONGEST_TOKEN or token.count(".") != 2:
        return None
    try:
        payload = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        subject, audiences = str(payload["sub"]), payload.get("aud", [])
        found = Claims(
            subject.removeprefix(ACCOUNT_PREFIX),
            [audiences] if isinstance(audiences, str) else [str(audience) for audience in audiences],
            float(payload.get("exp", "inf")),
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return found if subject.startswith(ACCOUNT_PREFIX) else None


def objection(account: str, audiences: list[str], settings: Settings) -> str:
    """Why such a token is not let in. Empty if it is."""
    if account not in settings.accounts:
        return f"the ServiceAccount {plain(account[:200])} is not in the registry's MX_SERVICE_ACCOUNTS"
    if not set(audiences) & set(settings.audiences):
        return f"the token is for another audience; project one with `audience: {settings.audiences[0]}`"
    return ""


class ApiServer:
    """Its calls block. Each thread keeps a connection of its own."""

    def __init__(self, settings: Settings) -> None:
        host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
        if not host or not port.isdecimal():
            raise SettingsError(
                "MX_SERVICE_ACCOUNTS needs the Kubernetes API server. Run the registry in a pod, "
                "or set KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT."
            )
        self._address, self._settings = Address(host, int(port)), settings
        self._folder = Path(settings.kubernetes_dir)
        self._threads = threading.local()
        try:
            self._own_token()
            self._connect()
        except (OSError, ValueError) as error:
            raise SettingsError(
                f"MX_SERVICE_ACCOUNTS needs the registry's own `token` and `ca.crt` in {self._folder} ({error}). "
                "Set automountServiceAccountToken: true on its pod, or name their folder in MX_KUBERNETES_DIR."
            ) from None

    def review(self, token: str) -> str:
        """Why the token is refused, or nothing if it is good. Raises ReviewError if we cannot learn which."""
        spec = {"token": token, "audiences": self._settings.audiences}
        status = self._post({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec})
        if status.get("authenticated") is not True:
            return f"Kubernetes does not accept the token ({plain(str(status.get('error', 'no reason given'))[:300])})"
        user = str(status.get("user", {}).get("username"))
        if not user.startswith(ACCOUNT_PREFIX):
            return "the token is not a ServiceAccount's"
        return objection(user.removeprefix(ACCOUNT_PREFIX), status.get("audiences", []), self._settings)

    def _post(self, review: dict[str, Any]) -> dict[str, Any]:
        kept = vars(self._threads).pop("connection", None)
        try:
            connection = kept or self._connect()
            headers = {"Authorization": f"Bearer {self._own_token()}", "Content-Type": "application/json"}
            connection.request("POST", _PATH, json.dumps(review).encode(), headers)
            response = connection.getresponse()
            body = response.read()
            self._threads.connection = connection
            if response.status in (200, 201):
                return dict(json.loads(body)["status"])
            cause = f"{response.status} {response.reason}. {_REMEDIES.get(response.status, '')}".strip()
        except (OSError, http.client.HTTPException, ValueError, TypeError, KeyError) as error:
            if kept and not isinstance(error, TimeoutError):  # The server may have closed it while it was idle.
                vars(self._threads).pop("connection", None)
                return self._post(review)
            cause = str(error)
        raise ReviewError(f"the Kubernetes API server at {self._address} reviews no tokens: {cause}")

    def _own_token(self) -> str:
        """Read each time, since the kubelet replaces it."""
        token = (self._folder / "token").read_text(encoding="utf-8-sig").strip()
        if len(token.split()) != 1:
            raise ValueError("the file `token` must hold one token")
        return token

    def _connect(self) -> http.client.HTTPSConnection:
        # Not the default context, which from Python 3.13 refuses the authorities of many clusters.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self._folder / "ca.crt")
        host, port = self._address.host, self._address.port
        return http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_SECONDS, context=context)
