"""Withdraws shares before an engine changes or frees their weights, and offers them again once they prove intact."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.caches import caches
from modelexpress.errors import ModelExpressError, RefitError
from modelexpress.refit.names import Publication
from modelexpress.serve.share import Share
from modelexpress.serve.worker import Worker

log = logging.getLogger(__name__)

_WRAPPED = "_modelexpress_wrapped"

Arguments = dict[str, Any]
_Hook = Callable[[Arguments], None]
# For each method of a class: what runs before it, and what runs after it succeeds.
Hooks = Mapping[str, tuple[_Hook | None, _Hook | None]]


class Lifecycle:
    """Whether this worker's weights may be read. A rank has one, for its model and its draft together."""

    def __init__(self) -> None:
        self._shares: dict[Share, Worker] = {}
        self._asleep = False
        self.version: Publication | None = None  # Once the weights are a run's, and no longer the checkpoint's.

    def watch(
        self,
        model: nn.Module,
        worker: Worker,
        share: Share,
        install_hooks: Callable[[], None],
        *,
        warms_up: bool = True,
    ) -> None:
        try:
            attempt(install_hooks)
            # RL frameworks write through this directly.
            if hasattr(model, "load_weights"):
                vars(model)["load_weights"] = attempt(lambda: _wrap(model.load_weights, withdraw, None))
            if warms_up:
                attempt(share.shard.weights.note_fragments)
            self._shares[share] = worker
        except ModelExpressError as error:
            log.warning("not sharing %s, as changes to it would go unseen: %s", share.shard, error)
            worker.drop(share)

    def drop(self, share: Share) -> None:
        """For good. Lets go of its weights, so that the engine can free them."""
        if worker := self._shares.pop(share, None):
            worker.drop(share)
            share.shard.weights.release()

    def forget(self) -> None:
        for share in list(self._shares):
            self.drop(share)
        self._asleep, self.version = False, None

    def withdraw(self) -> None:
        for share in self._shares:
            share.withdraw()

    def sleep(self) -> None:
        self._asleep = True
        self.withdraw()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if self._asleep and (tags is None or "weights" in tags):
            self._asleep = False
            self.check("sleep")

    def require_awake(self) -> None:
        """Their memory is unmapped, and to touch it would crash the worker."""
        if self._asleep:
            raise RefitError("its weights are asleep. Call /wake_up?tags=weights first.")

    def check(self, after: str, *, only_withdrawn: bool = False) -> None:
        """The digests decide. That covers a deep sleep, a partial reload and a reload of other weights alike."""
        for share in [] if self._asleep else self._shares:
            if only_withdrawn and not share.is_withdrawn:
                continue
            try:
                attempt(functools.partial(share.offer_if_intact, after))
            except ModelExpressError as error:
                log.warning("not sharing %s: %s", share.shard, error)
                share.withdraw()


lifecycle = Lifecycle()


def withdraw(arguments: Arguments) -> None:
    lifecycle.withdraw()


def check(after: str) -> _Hook:
    return lambda arguments: lifecycle.check(after)


def after_warm_up(arguments: Arguments) -> None:
    lifecycle.check("warm-up")
    caches.warmed_up()


def install(owner: type, hooks: Hooks) -> None:
    for name, (before, after) in hooks.items():
        setattr(owner, name, _wrap(getattr(owner, name), before, after))


def _wrap(method: Any, before: _Hook | None, after: _Hook | None) -> Any:
    if hasattr(method, _WRAPPED):
        return method
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if before:
            before(bound.arguments)
        result = method(*args, **kwargs)
        if after:
            after(bound.arguments)
        return result

    setattr(wrapped, _WRAPPED, True)
    return wrapped
