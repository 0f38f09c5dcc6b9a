"""Starts one rank of a replica, for any engine. All of a replica's ranks take the same path."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from modelexpress.errors import LoadError, ModelExpressError
from modelexpress.identity.source import SourceIdentity
from modelexpress.peer.find import with_same_layout
from modelexpress.peer.node import Node, log_load
from modelexpress.peer.pull import Pulled, pull
from modelexpress.peer.share import Shard, Share
from modelexpress.peer.source import Source
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

T = TypeVar("T")

_OBJECTION_BYTES = 1024


class Adapter(Protocol):
    """What an engine supplies for one model on one rank."""

    def groups(self) -> Sequence[dist.ProcessGroup]:
        """CPU groups that together connect every rank that loads this model with us."""

    def node(self) -> Node:
        """Raises if peers are turned off or wrongly set up."""

    def identify(self) -> tuple[SourceIdentity, int]:
        """Raises if these weights cannot be named, or must not be shared."""

    def revision(self) -> str:
        """The identity's revision as the checkpoint is now."""

    def build_placeholder(self, hints: Mapping[str, str]) -> None:
        """Builds the model and post-processes placeholder values, as the source with these hints did."""

    def discard(self) -> None:
        """Frees the placeholder, even a half-built one, and undoes what building it registered."""

    def load_from_storage(self, reason: str, *, to_share: bool) -> None: ...

    def discover(self) -> Weights: ...

    def refresh(self) -> nn.Module:
        """Rebuilds what cannot be sent, without rewriting any discovered byte, and returns the model."""

    def hints(self) -> Mapping[str, str]: ...

    def describe(self) -> tuple[str, str]:
        """The shard and the experts held, for people."""


def start(adapter: Adapter) -> tuple[nn.Module, Share | None]:
    return _Start(adapter).run()


def guarded(step: Callable[[], T]) -> tuple[T | None, str]:
    """The result, or why there is none. The engine boundary: a bug of ours must not block a start."""
    try:
        return step(), ""
    except ModelExpressError as error:
        return None, str(error)
    except Exception as error:
        log.exception("unexpected failure; carrying on without peers")
        return None, f"unexpected {type(error).__name__}: {error}"


class _Start:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._named: tuple[Node, SourceIdentity, int] | None = None
        self._weights: Weights | None = None

    def run(self) -> tuple[nn.Module, Share | None]:
        adapter = self._adapter
        try:
            sources = self._agree(self._find)
            node, weights, sources = self._agree(lambda: self._build(sources))
            pulled, model = self._agree(lambda: (pull(sources, weights, node.settings), adapter.refresh()))
        except LoadError as error:
            reason = str(error)
        else:
            return model, self._finish(pulled.summary(), pulled)

        # Outside the handler, whose traceback would keep the first model alive beside the second.
        self._weights = weights = None  # type: ignore[assignment]
        adapter.discard()
        started = time.monotonic()
        adapter.load_from_storage(reason, to_share=self._named is not None)
        summary = peer_pb2.Summary(origin="storage", reason=reason, seconds=time.monotonic() - started)
        if self._named:
            self._weights, problem = guarded(self._discover_loaded)
            if problem:
                log.warning("the weights are loaded but not shared: %s", problem)
        return adapter.refresh(), self._finish(summary, None)

    def _find(self) -> list[Source]:
        self._named = node, identity, rank = (self._adapter.node(), *self._adapter.identify())
        return node.find(identity, rank)

    def _build(self, sources: list[Source]) -> tuple[Node, Weights, list[Source]]:
        self._adapter.build_placeholder(sources[0].description.hints)
        self._weights = self._adapter.discover()
        return self._adapter.node(), self._weights, with_same_layout(sources, self._weights)

    def _discover_loaded(self) -> Weights:
        if self._named and self._adapter.revision() != self._named[1].revision:
            raise LoadError("the checkpoint changed while it was being read")
        return self._adapter.discover()

    def _finish(self, summary: peer_pb2.Summary, pulled: Pulled | None) -> Share | None:
        summary.shard, summary.experts = guarded(self._adapter.describe)[0] or ("", "")
        if not self._named:
            log_load("", None, summary)
            return None
        node, identity, rank = self._named
        share = None
        if weights := self._weights:
            summary.bytes = weights.pieces.nbytes

            def offer() -> Share:
                manifest = pulled.manifest if pulled else weights.take_manifest()
                return node.share(Shard(identity, rank, weights, manifest, summary, self._adapter.hints()))

            share, problem = guarded(offer)
            if problem:
                log.warning("the weights are loaded but not shared: %s", problem)
        log_load(identity.mx_source_id, rank, summary)
        return share

    def _agree(self, step: Callable[[], T]) -> T:
        """Runs a step, then raises LoadError on every rank if it failed on any."""
        result, own = guarded(step)
        objection = _first_objection(self._adapter.groups(), own)
        if objection or result is None:
            raise LoadError(own or f"another rank of this replica cannot load from peers: {objection}")
        return result


def _first_objection(groups: Sequence[dist.ProcessGroup], objection: str) -> str:
    for group in groups:
        text = objection.encode(errors="replace")[:_OBJECTION_BYTES].ljust(_OBJECTION_BYTES, b"\0")
        ballot = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        ballots = [torch.empty_like(ballot) for _ in range(group.size())]
        dist.all_gather(ballots, ballot, group=group)
        texts = (other.numpy().tobytes().rstrip(b"\0").decode(errors="replace") for other in ballots)
        objection = next(filter(None, texts), "")
    return objection
