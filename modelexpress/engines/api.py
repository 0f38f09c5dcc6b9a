"""A client of an engine's HTTP server. It needs neither torch nor the engine."""

import contextlib
import http.client
import json
import re
import socket
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from modelexpress.errors import ModelExpressError, SettingsError
from modelexpress.text import plain

_LONGEST_ANSWER, _LONGEST_ERROR = 16 << 20, 4096
# People have the address that their client uses, or that of a request.
_ROUTE = re.compile(
    r"(/v1(/(models|(chat/)?completions|chat|responses|messages|embeddings))?|/(generate|health|docs|metrics))?/*$"
)


def base_url(text: str, usual_port: int) -> str:
    """A bare host gets the engine's port. With a scheme and no port, the scheme's own port applies."""
    text = text.strip()
    has_scheme = "://" in text
    if "@" in text:
        raise SettingsError("an address must not hold a user or a password. Give it as the API key.")
    with contextlib.suppress(ValueError):
        url = urlsplit(text if has_scheme else f"http://{text}")
        port = url.port or (None if has_scheme else usual_port)
        path = _ROUTE.sub("", url.path, count=1)
        is_a_model = not has_scheme and not url.port and path
        if url.scheme in ("http", "https") and url.hostname and not is_a_model and not re.search(r"\s", text):
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
            return f"{url.scheme}://{host}{f':{port}' if port else ''}{path}"
    raise SettingsError(f"{text!r} is not the address of a running replica, such as http://10.0.0.7:{usual_port}.")


class ApiError(ModelExpressError):
    """`status` is the HTTP status, or 0 if the server gave none."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(plain(message))
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: object) -> None:
        """Following one would send the API key to a server that the user did not name."""


class EngineApi:
    def __init__(self, url: str, api_key: str = "", timeout: float = 600) -> None:
        self.url, self._timeout = url.rstrip("/"), timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        # A proxy that is meant for downloads must not capture traffic inside the cluster.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)

    def request(self, route: str, body: object = None, headers: Mapping[str, str] = {}, timeout: float = 0) -> Any:
        """A POST if there is a `body`, else a GET. Returns the answer's JSON, or its text if it is not JSON."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {**self._headers, **headers})
        try:
            with self._opener.open(request, timeout=timeout or self._timeout) as response:
                text = response.read(_LONGEST_ANSWER).decode(errors="replace")
        except urllib.error.HTTPError as error:
            raise ApiError(f"{request.full_url}: {_message(error)}", error.code) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ApiError(f"{request.full_url}: {getattr(error, 'reason', error)}") from None
        with contextlib.suppress(ValueError):
            return json.loads(text)
        return text

    def has_stopped_listening(self) -> bool:
        url = urlsplit(self.url)
        try:
            socket.create_connection((url.hostname, url.port or (443 if url.scheme == "https" else 80)), 1).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False


def _message(error: urllib.error.HTTPError) -> str:
    if target := error.headers.get("Location"):
        return f"it redirects to {target}. Give that address instead."
    text = error.read(_LONGEST_ERROR).decode(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(text)["error"]["message"])
    return f"{error.code} {text}"
