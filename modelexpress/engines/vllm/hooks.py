"""Withdraws shares before vLLM changes or frees their weights, and offers them again once they prove intact.

vLLM tells a loader about sleep only from 0.35, and never about most reloads, so the worker's methods are wrapped.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.utils.import_utils import resolve_obj_by_qualname

from modelexpress.engines.boundary import attempt
from modelexpress.errors import ModelExpressError
from modelexpress.peer.node import Node
from modelexpress.peer.share import Share

log = logging.getLogger(__name__)

_WRAPPED = "_modelexpress_wrapped"


class Lifecycle:
    """Whether this worker's weights may be read. A rank has one, for its model and its draft together."""

    def __init__(self) -> None:
        self._shares: dict[Share, Node] = {}
        self._asleep = False

    def watch(self, config: Any, model: nn.Module, node: Node, share: Share) -> None:
        try:
            attempt(lambda: _install(config, model))
            attempt(share.shard.weights.note_fragments)
            self._shares[share] = node
        except ModelExpressError as error:
            log.warning("not sharing %s, as changes to it would go unseen: %s", share.shard, error)
            node.drop(share)

    def forget(self) -> None:
        """Lets go of the weights, so that the process can free them and start another engine."""
        while self._shares:
            share, node = self._shares.popitem()
            node.drop(share)
        self._asleep = False

    def withdraw(self) -> None:
        for share in self._shares:
            share.withdraw()

    def sleep(self) -> None:
        self._asleep = True
        self.withdraw()

    def wake_up(self, tags: list[str] | None) -> None:
        if self._asleep and (tags is None or "weights" in tags):
            self._asleep = False
            self.check("sleep")

    def check(self, after: str) -> None:
        """The digests decide. That covers a deep sleep, a partial reload and a reload of other weights alike."""
        for share in [] if self._asleep else self._shares:
            try:
                attempt(functools.partial(share.offer_if_intact, after))
            except ModelExpressError as error:
                log.warning("not sharing %s: %s", share.shard, error)
                share.withdraw()


lifecycle = Lifecycle()

_Arguments = dict[str, Any]
_Hook = Callable[[_Arguments], None]


def _withdraw(arguments: _Arguments) -> None:
    lifecycle.withdraw()


def _discard(arguments: _Arguments) -> None:
    if "weights" in arguments["tags"]:
        lifecycle.sleep()


# For each method of the worker: what runs before it, and what runs after it succeeds.
WORKER_HOOKS: dict[str, tuple[_Hook | None, _Hook | None]] = {
    "sleep": (lambda arguments: lifecycle.sleep(), None),
    "wake_up": (None, lambda arguments: lifecycle.wake_up(arguments["tags"])),
    "discard": (_discard, None),
    "reload_weights": (_withdraw, lambda arguments: lifecycle.check("a reload")),
    "reset_weights": (_withdraw, None),
    "start_weight_update": (_withdraw, None),
    "start_draft_weight_update": (_withdraw, None),
    "finish_weight_update": (None, lambda arguments: lifecycle.check("a weight update")),
    "checkpoint_prepare": (_withdraw, None),
    "checkpoint_restore": (None, lambda arguments: lifecycle.check("a process checkpoint")),
    "compile_or_warm_up_model": (None, lambda arguments: lifecycle.check("warm-up")),
    "shutdown": (lambda arguments: lifecycle.forget(), None),
}


def _install(config: Any, model: nn.Module) -> None:
    worker_class = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    for name, (before, after) in WORKER_HOOKS.items():
        setattr(worker_class, name, _wrap(getattr(worker_class, name), before, after))
    # Worker extensions of RL frameworks write through this directly.
    if hasattr(model, "load_weights"):
        vars(model)["load_weights"] = _wrap(model.load_weights, _withdraw, None)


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
