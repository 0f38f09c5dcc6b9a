"""The routes by which a trainer takes a vLLM server through an update. It needs no vLLM."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from modelexpress.engines.api import ApiError
from modelexpress.engines.refit.driver import INCOMPLETE, MARGIN_SECONDS, Server, update
from modelexpress.errors import RefitError
from modelexpress.refit.trainer.trainer import Trainer

# Our workers have methods of these names. The first says whether the last update failed before it changed any weight.
FAILURE_REPORT, PULL_REPORT = "modelexpress_failure_report", "modelexpress_pull_report"
# Unlike /resume, this leaves a server paused while some of its memory, such as the KV cache, is asleep.
_RESUME = "wake_up?tags=scheduling"


def update_vllm(
    trainer: Trainer,
    urls: str | Sequence[str],
    *,
    pause: Literal["wait", "abort", "keep"] = "wait",
    optional: str = "",
    api_key: str = "",
) -> None:
    """Call it on one rank. No server is paused before all have pulled the trainer's latest version."""
    update(_Server, trainer, urls, pause, optional, api_key)


class _Server(Server):
    usual_port = 8000

    def begin_pull(self, info: Mapping[str, object]) -> None:
        self.post("init_weight_transfer_engine", init_info=info)

    def progress(self) -> list[Any]:
        return list(self.post("collective_rpc", method=PULL_REPORT)["results"])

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
            match self.post("collective_rpc", MARGIN_SECONDS, method=FAILURE_REPORT):
                case {"results": [first, *others]}:
                    return all(report == {"is_unchanged": True} for report in (first, *others))
        return False

    def _restores(self, version: str) -> bool:
        try:
            self.post("update_weight_version", MARGIN_SECONDS, new_version=version)
            self.post(_RESUME, MARGIN_SECONDS)
        except RefitError:
            return False
        return True

    def _missing(self, route: str) -> str:
        try:
            self._api.request("/version", timeout=MARGIN_SECONDS)
        except ApiError:
            return "give the address of a vLLM server itself, and not that of a router or of one of its pages"
        return "start it with VLLM_SERVER_DEV_MODE=1. A router does not pass these routes on, so name each server"
