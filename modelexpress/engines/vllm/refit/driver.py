"""Takes vLLM servers through an update, over their own routes. It runs in the trainer and needs no vLLM."""

import contextlib
import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from typing import Literal

from modelexpress.errors import RefitError, SettingsError
from modelexpress.refit.trainer.trainer import Trainer
from modelexpress.text import plain
from modelexpress.threads import DaemonExecutor

# The pull, the install and a margin: by then a replica whose ranks are alive has given its own answer.
_PHASES, _MARGIN_SECONDS = 2, 15
# vLLM's routes pass on only an error's text, so these words are how a server says that it is safe to resume.
UNCHANGED = "the weights are unchanged"
# Unlike /resume, this leaves a server paused while some of its memory, such as the KV cache, is asleep.
_RESUME = "wake_up?tags=scheduling"
INCOMPLETE = "incomplete"
_ANSWER_BYTES = 4096


def update_vllm(
    trainer: Trainer,
    urls: str | Sequence[str],
    *,
    pause: Literal["wait", "abort", "keep"] = "wait",
    optional: str = "",
    api_key: str = "",
) -> None:
    """Call it on one rank. No server is paused before all have pulled the trainer's latest version."""
    addresses = [urls] if isinstance(urls, str) else list(dict.fromkeys(urls))
    if not addresses or not all(isinstance(url, str) and re.match(r"https?://[^/]", url) for url in addresses):
        raise SettingsError(f"urls must name vLLM servers, such as http://rollout:8000, not {urls!r}")
    if pause not in ("wait", "abort", "keep"):
        raise SettingsError(f"pause must be wait, abort or keep, not {pause!r}")
    timeout = _PHASES * trainer.settings.refit_timeout + _MARGIN_SECONDS
    servers = [_Server(url.rstrip("/"), api_key, timeout) for url in addresses]
    trainer.wait()
    version, init_info = trainer.version, {"run": trainer.run, "version_id": trainer.version, "optional": optional}
    failures = _on_all(servers, lambda server: server.post("init_weight_transfer_engine", init_info=init_info))
    try:
        trainer.wait()
    except RefitError as error:
        failures = failures or [str(error)]
    if failures:
        raise RefitError(f"no server has changed its weights. {'; '.join(failures)}")
    if failures := _on_all(servers, lambda server: server.install(str(version), pause)):
        raise RefitError(
            f"{len(failures)} of {len(servers)} servers are not at version {version}. {'; '.join(failures)}"
        )


def _on_all(servers: list["_Server"], step: Callable[["_Server"], None]) -> list[str]:
    """All at once, since servers that are the DP ranks of one replica wait for each other."""
    failures = []
    for job in [DaemonExecutor().submit(step, server) for server in servers]:
        try:
            job.result()
        except RefitError as error:
            failures.append(str(error))
    return failures


class _Server:
    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        }

    def install(self, version: str, pause: str) -> None:
        before, has_begun = self._version(), False
        try:
            self.post(f"pause?mode={pause}")
            # Said first, since we may die, or the server hang, while its weights change.
            self.post("update_weight_version", new_version=INCOMPLETE)
            has_begun = True
            self.post("start_weight_update")
            self.post("update_weights", update_info={"version_id": version})
            self.post("finish_weight_update", weight_version=version)
        except RefitError as error:
            if before != INCOMPLETE and (not has_begun or UNCHANGED in str(error)) and self._restores(before):
                raise
            raise RefitError(f"{error} (it stays paused)") from None
        self.post(_RESUME)

    def _version(self) -> str:
        try:
            return str(json.loads(self._request("weight_info", None, self._timeout))["weight_version"])
        except (ValueError, KeyError, TypeError):
            raise RefitError(f"{self._url}/weight_info does not answer as vLLM does") from None

    def _restores(self, version: str) -> bool:
        try:
            self.post("update_weight_version", _MARGIN_SECONDS, new_version=version)
            self.post(_RESUME, _MARGIN_SECONDS)
        except RefitError:
            return False
        return True

    def post(self, route: str, timeout: float = 0, /, **body: object) -> None:
        self._request(route, json.dumps(body).encode(), timeout or self._timeout)

    def _request(self, route: str, body: bytes | None, timeout: float) -> bytes:
        request = urllib.request.Request(f"{self._url}/{route}", body, self._headers)
        # A proxy that is meant for downloads must not capture traffic inside the cluster.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=timeout) as response:
                return bytes(response.read(_ANSWER_BYTES))
        except urllib.error.HTTPError as error:
            why = "it has no such route; start it with VLLM_SERVER_DEV_MODE=1" if error.code == 404 else _message(error)
        except (OSError, http.client.HTTPException) as error:
            why = str(error)
        raise RefitError(plain(f"{request.full_url}: {why}"))


def _message(error: urllib.error.HTTPError) -> str:
    text = error.read(_ANSWER_BYTES).decode(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(text)["error"]["message"])
    return f"{error.code} {text}"
