"""Takes vLLM servers through an update, over their own routes. It runs in the trainer and needs no vLLM."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Literal

from modelexpress.engines.api import ApiError, EngineApi
from modelexpress.errors import RefitError, SettingsError
from modelexpress.refit.trainer.trainer import Trainer
from modelexpress.threads import DaemonExecutor

# A request may take as long as a pull, an install and a margin. By then a replica with live ranks has answered.
_PHASES, _MARGIN_SECONDS = 2, 15
# Our workers have a method of this name, which says whether the last update failed before it changed any weight.
FAILURE_REPORT = "modelexpress_failure_report"
# Unlike /resume, this leaves a server paused while some of its memory, such as the KV cache, is asleep.
_RESUME = "wake_up?tags=scheduling"
INCOMPLETE = "incomplete"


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
    servers = [_Server(url, api_key, timeout) for url in addresses]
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


def _on_all(servers: list["_Server"], step: Callable[["_Server"], object]) -> list[str]:
    """Runs the step on all servers at once, since servers that are the DP ranks of one replica wait for each other."""
    failures = []
    for job in [DaemonExecutor().submit(step, server) for server in servers]:
        try:
            job.result()
        except RefitError as error:
            failures.append(str(error))
    return failures


class _Server:
    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        self._api = EngineApi(url, api_key, timeout)

    def install(self, version: str, pause: str) -> None:
        before, has_begun = self._version(), False
        try:
            self.post(f"pause?mode={pause}")
            # The label changes first, since we may die, or the server hang, while its weights change.
            self.post("update_weight_version", new_version=INCOMPLETE)
            has_begun = True
            self.post("start_weight_update")
            self.post("update_weights", update_info={"version_id": version})
            self.post("finish_weight_update", weight_version=version)
        except RefitError as error:
            if before != INCOMPLETE and (not has_begun or self._is_unchanged()) and self._restores(before):
                raise
            raise RefitError(f"{error} (it stays paused)") from None
        self.post(_RESUME)

    def _version(self) -> str:
        match self._request("weight_info"):
            case {"weight_version": version}:
                return str(version)
        raise RefitError(f"{self._api.url}/weight_info does not answer as vLLM does")

    def _is_unchanged(self) -> bool:
        with contextlib.suppress(RefitError):
            match self.post("collective_rpc", _MARGIN_SECONDS, method=FAILURE_REPORT):
                case {"results": [first, *others]}:
                    return all(report == {"is_unchanged": True} for report in (first, *others))
        return False

    def _restores(self, version: str) -> bool:
        try:
            self.post("update_weight_version", _MARGIN_SECONDS, new_version=version)
            self.post(_RESUME, _MARGIN_SECONDS)
        except RefitError:
            return False
        return True

    def post(self, route: str, timeout: float = 0, /, **body: object) -> object:
        return self._request(route, body, timeout)

    def _request(self, route: str, body: object = None, timeout: float = 0) -> object:
        try:
            return self._api.request(f"/{route}", body, timeout=timeout)
        except ApiError as error:
            no_route = f"{self._api.url}/{route}: it has no such route; start it with VLLM_SERVER_DEV_MODE=1"
            raise RefitError(no_route if error.status == 404 else str(error)) from None
