"""Takes servers through an update, over their own routes. It runs in the trainer and needs no engine."""

import abc
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from typing import Any

from modelexpress.engines.api import ApiError, EngineApi, base_url
from modelexpress.errors import RefitError, SettingsError
from modelexpress.refit.trainer.trainer import Trainer
from modelexpress.threads import DaemonExecutor

# A request may take as long as a pull, an install and a margin. By then a replica with live ranks has answered.
_PHASES, MARGIN_SECONDS = 2, 15
_POLL_SECONDS, _LOOK_SECONDS = 0.2, 5
# The version of a server whose weights are changing.
INCOMPLETE = "incomplete"


class Server(abc.ABC):
    usual_port: int

    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        self._api, self._timeout = EngineApi(url, api_key, timeout), timeout

    @abc.abstractmethod
    def begin_pull(self, info: Mapping[str, object]) -> None: ...

    @abc.abstractmethod
    def progress(self) -> list[Any]:
        """What the ranks that it answers for say of their pulls."""

    @abc.abstractmethod
    def install(self, version: str, pause: str) -> None: ...

    @abc.abstractmethod
    def _missing(self, route: str) -> str:
        """Why it has no such route."""

    def wait_for_pull(self) -> None:
        deadline = time.monotonic() + self._timeout
        ranks = self.progress()
        while any(rank["is_pulling"] for rank in ranks):
            if time.monotonic() > deadline:
                raise RefitError(f"{self._api.url} is still pulling. Raise MX_TRANSFER_TIMEOUT.")
            time.sleep(_POLL_SECONDS)
            ranks = self.progress()
        if failure := max((rank["failure"] for rank in ranks), default=""):
            raise RefitError(f"{self._api.url}: {failure}")

    def post(self, route: str, timeout: float = 0, /, **body: object) -> Any:
        return self._request(route, body, timeout)

    def _request(self, route: str, body: object = None, timeout: float = 0) -> Any:
        job = DaemonExecutor().submit(self._api.request, f"/{route}", body, timeout=timeout)
        # When its engine dies, vLLM stops listening, but never answers the requests that it has.
        while wait([job], _LOOK_SECONDS).not_done:
            if self._api.has_stopped_listening():
                raise RefitError(f"{self._api.url}/{route}: the server has shut down. See its log.")
        try:
            return job.result()
        except ApiError as error:
            if error.status == 404:
                raise RefitError(f"{self._api.url}/{route}: it has no such route; {self._missing(route)}") from None
            remedy = ". Pass its key as api_key" if error.status in (401, 403) else ""
            raise RefitError(f"{error}{remedy}", kind=str(error.status)) from None


def update(
    kind: type[Server], trainer: Trainer, urls: str | Sequence[str], pause: str, optional: str, api_key: str
) -> None:
    """No server is paused before all have pulled the trainer's latest version."""
    if pause not in ("wait", "abort", "keep"):
        raise SettingsError(f"pause must be wait, abort or keep, not {pause!r}")
    timeout = _PHASES * trainer.settings.refit_timeout + MARGIN_SECONDS
    servers = [kind(url, api_key.strip(), timeout) for url in addresses(urls, kind.usual_port)]
    trainer.wait()
    version = trainer.version
    info = {"run": trainer.run, "version_id": version, "optional": optional}
    if awaited := trainer.awaited:
        info |= {"forms": awaited.catalog.forms_digest, "token": awaited.publication.token}
    failures = _on_all(servers, lambda server: server.begin_pull(info))
    try:
        trainer.wait()
    except RefitError as error:
        failures = failures or [str(error)]
    if trainer.settings.refit_store:  # The trainer does not hear of those who read the store.
        failures = failures or _on_all(servers, kind.wait_for_pull)
    if failures:
        raise RefitError(f"no server has changed its weights. {'; '.join(failures)}")
    if failures := _on_all(servers, lambda server: server.install(str(version), pause)):
        raise RefitError(
            f"{len(failures)} of {len(servers)} servers are not at version {version}. {'; '.join(failures)}"
        )


def addresses(urls: str | Sequence[str], usual_port: int) -> list[str]:
    """A client's `base_url` is an object that prints as its address."""
    is_one = isinstance(urls, str) or not isinstance(urls, Iterable)
    given = str(urls).replace(",", " ").split() if is_one else list(urls)
    if not urls or not given or not all(isinstance(url, str) or "://" in str(url) for url in given):
        raise SettingsError(f"urls must name servers, such as http://rollout:{usual_port}, not {urls!r}")
    return list(dict.fromkeys(base_url(str(url), usual_port) for url in given))


def _on_all(servers: list[Server], step: Callable[[Server], object]) -> list[str]:
    """Runs the step on all servers at once, since servers that are the DP ranks of one replica wait for each other."""
    failures = []
    for job in [DaemonExecutor().submit(step, server) for server in servers]:
        try:
            job.result()
        except RefitError as error:
            failures.append(str(error))
    return failures
