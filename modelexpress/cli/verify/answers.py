"""Asks a replica for greedy completions, and compares them with another's."""

import secrets
from collections.abc import Iterable
from typing import NamedTuple

from modelexpress.engines.api import ApiError, EngineApi

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):",
    "Summarise the plot of Hamlet in one sentence.",
    "17 times 23 equals",
)
_NEW_TOKENS = 16
_LISTING_SECONDS = 15


class Answers(NamedTuple):
    tokens: list[str]
    logprobs: list[float]


def served_models(server: EngineApi) -> list[str]:
    """The names of the model itself, without those of its LoRA adapters."""
    try:
        models = server.request("/v1/models", timeout=_LISTING_SECONDS)["data"]
        return [str(model["id"]) for model in models if not model.get("parent")] or [models[0]["id"]]
    except (LookupError, TypeError, AttributeError):
        raise ApiError(f"{server.url}/v1/models lists no model. Is it a vLLM or SGLang server?") from None


def ask(server: EngineApi, model: str, dp_ranks: Iterable[int | None]) -> Answers:
    """Sends one prompt at a time to each data-parallel rank, so that any two replicas form the same batches."""
    answers = Answers([], [])
    for dp_rank in dp_ranks:
        for prompt in PROMPTS:
            body = {
                "model": model,
                "prompt": prompt,
                "max_tokens": _NEW_TOKENS,
                "temperature": 0,
                "logprobs": 1,
                "ignore_eos": True,
                "return_tokens_as_token_ids": True,
                "cache_salt": secrets.token_hex(16),  # A hit in the prefix cache would change how the sums round.
            }
            headers = {} if dp_rank is None else {"X-data-parallel-rank": str(dp_rank)}
            try:
                logprobs = server.request("/v1/completions", body, headers)["choices"][0]["logprobs"]
                answers.tokens.extend(logprobs["tokens"])
                answers.logprobs.extend(map(float, logprobs["token_logprobs"]))
            except (LookupError, TypeError, ValueError):
                raise ApiError(f"{server.url}/v1/completions gave no logprobs. Is it a generative model?") from None
    return answers


def differences(expected: Answers, got: Answers, tolerance: float) -> list[str]:
    if not expected.tokens or got.tokens != expected.tokens:
        return ["the replicas generated different tokens" if expected.tokens else "nothing was generated"]
    gaps = [abs(a - b) for a, b in zip(expected.logprobs, got.logprobs, strict=True)]
    wrong = [gap for gap in gaps if not gap <= tolerance]  # This form also catches a NaN.
    return [f"{len(wrong)} logprobs differ, by up to {max(wrong):.3g}"] if wrong else []


def agreement(answers: Answers, tolerance: float) -> str:
    how = f"agree within {tolerance:g}" if tolerance else "are identical"
    return f"{len(answers.tokens)} tokens and their logprobs {how}"
