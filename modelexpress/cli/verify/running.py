"""Compares two replicas that are already running, since a large model does not fit twice on one host."""

import argparse
import contextlib
import itertools
import os
import re
from collections.abc import Sequence

from modelexpress.cli.verify.answers import PROMPTS, Answers, agreement, ask, differences, served_models
from modelexpress.engines import api
from modelexpress.engines.api import ApiError, EngineApi
from modelexpress.errors import SettingsError
from modelexpress.settings.values import TOKEN_PATTERN
from modelexpress.text import plain

_VLLM_PORT = 8000
_USAGE = "modelexpress verify URL --against URL [--api-key KEY [KEY]] [--served-model-name NAME [NAME]]"


def run(words: Sequence[str], against: str, tolerance: float) -> bool:
    """`words` are the replica's URL and the options. An option's first value is for it, and its last for the other."""
    parser = argparse.ArgumentParser(usage=_USAGE, prog="modelexpress verify", add_help=False)
    parser.add_argument("url", nargs="?", default=f"localhost:{_VLLM_PORT}")
    parser.add_argument("--api-key", "--api_key", nargs="+", action="extend")
    parser.add_argument("--served-model-name", "--served_model_name", nargs="+", action="extend")
    given = parser.parse_args(words)
    keys, names = given.api_key or [os.environ.get("VLLM_API_KEY", "")], given.served_model_name or [""]
    if len(keys) > 2 or len(names) > 2:
        parser.error("--api-key and --served-model-name take one value for both replicas, or one for each")
    urls = base_url(given.url), base_url(against)
    if urls[0] == urls[1]:
        raise SettingsError(f"both addresses are {urls[0]}, which would prove nothing. Name two replicas.")
    ours, theirs = _Replica(urls[0], keys[0], names[0]), _Replica(urls[1], keys[-1], names[-1])
    # Every rank of the replica under test is asked, since each holds weights of its own.
    theirs.dp_ranks = list(itertools.islice(itertools.cycle(theirs.dp_ranks), len(ours.dp_ranks)))

    for replica in (ours, theirs):
        print(plain(f"Sending {len(PROMPTS) * len(replica.dp_ranks)} prompts to {replica.model} at {replica.url}"))
    got, expected = ours.ask(), theirs.ask()
    if not (problems := differences(expected, got, tolerance)):
        print(f"PASSED: {agreement(expected, tolerance)}.")
        return True
    for replica, first in ((ours, got), (theirs, expected)):
        if differences(first, replica.ask(), tolerance):
            print(
                f"INCONCLUSIVE: {problems[0]}, but {replica.url} also differs from itself. Other requests change how "
                "its sums round, and a Service answers from several pods. Name one idle pod, or give --tolerance."
            )
            return False
    print(f"FAILED: {problems[0]}. Each agrees with itself, so their weights, settings or hardware differ.")
    return False


def base_url(text: str) -> str:
    try:
        return api.base_url(text, _VLLM_PORT)
    except SettingsError as error:
        raise SettingsError(f"{error}\n{_USAGE}") from None


class _Replica(EngineApi):
    def __init__(self, url: str, api_key: str, model: str) -> None:
        if (api_key := api_key.strip()) and not re.fullmatch(TOKEN_PATTERN, api_key):
            raise SettingsError(f"the API key for {url} must be printable ASCII without spaces")
        super().__init__(url, api_key)
        try:
            served = served_models(self)
        except ApiError as error:
            if error.status not in (401, 403):
                raise
            cause = "refuses that API key" if api_key else "needs an API key"
            raise SettingsError(f"{url} {cause}. Give its key with --api-key, or in VLLM_API_KEY.") from None
        if model and model not in served:
            raise SettingsError(f"{url} does not serve {model}. It serves {', '.join(served)}.")
        self.model, self.dp_ranks = model or served[0], self._find_dp_ranks()

    def _find_dp_ranks(self) -> list[int | None]:
        """vLLM labels its metrics with each data-parallel rank. None leaves the choice to the server."""
        ranks: set[int] = set()
        with contextlib.suppress(ApiError):
            metrics = str(self.request("/metrics"))
            ranks = set(map(int, re.findall(r'vllm:num_requests_running{[^}]*\bengine="(\d{1,5})"', metrics)))
        return [*sorted(ranks)] if len(ranks) > 1 else [None]

    def ask(self) -> Answers:
        return ask(self, self.model, self.dp_ranks)
