"""The routes by which a trainer takes an SGLang server through an update. It needs no SGLang."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from modelexpress.engines.refit.driver import INCOMPLETE, MARGIN_SECONDS, Server, update
from modelexpress.errors import RefitError
from modelexpress.refit.trainer.trainer import Trainer

# SGLang has no route for a plugin's calls that leaves it serving, so ours travel as the name of a weight.
CALL_PREFIX = "modelexpress:"
# In the handles of /update_weights_from_ipc, this key has the version.
VERSION_KEY = "modelexpress"
_START_IT = "Start it with --load-format remote_instance --remote-instance-weight-loader-backend modelexpress"


def update_sglang(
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
    usual_port = 30000
    _holds_a_mixture = False

    def begin_pull(self, info: Mapping[str, object]) -> None:
        ranks = self._call(info)
        self._holds_a_mixture = any(rank["fault"] for rank in ranks)
        if failure := max(rank["failure"] for rank in ranks):
            raise RefitError(f"{self._api.url}: {failure}")

    def progress(self) -> list[Any]:
        return self._call({})

    def _call(self, info: Mapping[str, object]) -> list[Any]:
        """The route can return only numbers, so they are the bytes of the answer. Each DP rank gives one."""
        try:
            answer = self.post("get_weights_by_name", name=CALL_PREFIX + json.dumps(info))
            return [json.loads(bytes(map(int, each))) for each in (answer if isinstance(answer[0], list) else [answer])]
        except (TypeError, ValueError, LookupError, RefitError) as error:
            if isinstance(error, RefitError) and error.kind != "400":
                raise
            raise RefitError(f"{self._api.url} takes no refits. {_START_IT}.") from None

    def install(self, version: str, pause: str) -> None:
        """Unless it is paused, SGLang itself waits for its requests. It names the version once that is installed."""
        try:
            # A server that holds a mixture has stopped generating, so a wait for its requests would never end.
            if pause != "wait" or self._holds_a_mixture:
                self.post("pause_generation", mode="abort" if pause == "abort" else "retract")
            self.post("update_weights_from_ipc", zmq_handles={VERSION_KEY: version}, weight_version=version)
        except RefitError as error:
            with contextlib.suppress(RefitError):
                if any(rank["fault"] for rank in self.progress()):
                    error = RefitError(f"{error} (it stays paused)")
                    self.post("pause_generation", MARGIN_SECONDS, mode="retract")
                    self.post("update_weight_version", MARGIN_SECONDS, new_version=INCOMPLETE, abort_all_requests=False)
                else:
                    self._resume()
            raise error from None
        self._resume()

    def _resume(self) -> None:
        self.post("continue_generation", torch_empty_cache=False)

    def _missing(self, route: str) -> str:
        return "give the address of an SGLang server itself, and not that of a router or of one of its pages"
