"""When the registry asks for a review. The clock is injected, and a function stands in for the API server."""

import asyncio
import base64
import json

import pytest

import modelexpress as mx
from modelexpress.access import accounts, keys, reviews
from modelexpress.errors import ReviewError

LIFETIME = 3600


def token(number=0, **changes):
    claims = {"sub": "system:serviceaccount:a:b", "aud": ["modelexpress"], "exp": LIFETIME, **changes}
    return f"head.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.{number}"


class Registry:
    def __init__(self):
        self.now, self.asked, self.answer = 0, [], ""
        self.reviews = reviews.Reviews(mx.Settings(service_accounts="a:b"), self._review, lambda: self.now)

    def _review(self, token):
        self.asked.append(token)
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    async def _call(self, token, host):
        return "" if self.reviews.is_accepted(token) else await self.reviews.refusal(token, host)

    async def _calls(self, tokens, host):
        answers = await asyncio.gather(*(self._call(token, host) for token in tokens), return_exceptions=True)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return answers

    def call(self, *tokens, host="one"):
        """The answers to calls that come at once. Reviews in the background have ended when it returns."""
        return self.loop.run_until_complete(self._calls(tokens, host))


@pytest.fixture
def registry(stack):
    registry = Registry()
    registry.loop = asyncio.new_event_loop()
    stack.callback(registry.loop.close)
    return registry


@pytest.mark.slow
def test_a_fleet_of_8000_costs_one_review_a_pod_and_the_next_ones_are_spread_out(registry):
    fleet = [token(pod) for pod in range(1000)] * 8
    assert set(registry.call(*fleet)) == {""} and len(registry.asked) == 1000
    for share, least, most in [(0.49, 1000, 1000), (0.75, 1300, 1700), (1, 2000, 2000)]:
        registry.now = share * reviews.REVIEW_SECONDS
        assert set(registry.call(*fleet)) == {""} and least <= len(registry.asked) <= most


def test_a_revoked_token_passes_only_until_its_next_review_ends(registry):
    registry.call(token())
    registry.now, registry.answer = reviews.REVIEW_SECONDS, "deleted"
    assert registry.call(token()) + registry.call(token()) == ["", "deleted"]


def test_a_token_that_was_idle_waits_for_its_review(registry):
    registry.call(token())
    registry.now, registry.answer = reviews.REVIEW_SECONDS + reviews.GRACE_SECONDS, "deleted"
    assert registry.call(token()) == ["deleted"]


def test_in_an_outage_a_known_token_holds_until_it_expires_and_a_new_one_waits(registry):
    registry.call(token())
    registry.answer = ReviewError("down")
    for registry.now in range(0, LIFETIME, 200):
        known, new = registry.call(token(), token(1))
        assert known == "" and isinstance(new, ReviewError)
    registry.now = LIFETIME
    assert "expired" in registry.call(token())[0]


def test_bad_tokens_cost_a_bounded_number_of_reviews_and_hold_up_no_other_host(registry):
    registry.call(token("known"))
    registry.answer = "wrong signature"
    answers = registry.call(*map(token, range(2000)))
    assert "" not in answers and len(registry.asked) <= 1 + reviews.REFUSALS_PER_HOST + 16
    registry.answer = ""
    assert registry.call(token(0), token("known")) == ["wrong signature", ""]
    assert "too many tokens from one" in str(registry.call(token("new"))[0])
    assert registry.call(token("new"), host="two") == [""]
    registry.now = reviews.REFUSAL_SECONDS
    assert registry.call(token(0)) == [""]


@pytest.mark.parametrize(
    "bad",
    [
        *["", "a.b.c", "a.W10.c", "a.\udcff.c", token("x" * 9000), token(sub="someone"), token(aud=7)],
        *[token(sub="system:serviceaccount:a:c"), token(aud="other"), token(exp=0), token(exp="nan"), token(exp=[])],
    ],
    ids=lambda text: str(len(text)),
)
def test_a_token_that_cannot_be_good_costs_no_review(registry, bad):
    (answer,) = registry.call(bad)
    assert answer and isinstance(answer, str) and not registry.asked


def test_a_token_may_name_its_one_audience_without_a_list():
    assert accounts.claims(token(aud="modelexpress")) == ("a:b", ["modelexpress"], LIFETIME)


@pytest.mark.parametrize("now", [0, 1, keys.PERIOD_SECONDS - 1])
def test_keys_overlap_for_a_period_and_are_gone_after_two(now):
    held = set(keys.for_time(b"secret", now))
    assert held & set(keys.for_time(b"secret", now + keys.PERIOD_SECONDS))
    assert not held & {*keys.for_time(b"secret", now + 2 * keys.PERIOD_SECONDS), *keys.for_time(b"other", now)}
