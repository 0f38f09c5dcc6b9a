"""The public way to load and share weights without an engine."""

import logging
import time
from collections.abc import Callable

import numpy as np

from modelexpress.errors import LoadError, ModelExpressError, SettingsError
from modelexpress.identity.source import SourceIdentity, is_index
from modelexpress.peer.find import with_same_layout
from modelexpress.peer.node import Node, log_load
from modelexpress.peer.pull import Pulled, pull
from modelexpress.peer.report import LoadReport
from modelexpress.peer.share import Shard
from modelexpress.settings import Settings
from modelexpress.weights.discover import Model, check_model, discover, require_memory
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)


class Peer:
    """Loads weights from other peers, and serves them until it closes or the process exits."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._node = Node(settings or Settings())

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Withdraws every share. Afterwards the weights may change or be freed."""
        self._node.close()

    def share(self, identity: SourceIdentity, rank: int, weights: Model) -> None:
        """Offers weights that are already in place. Readers refuse them if they change afterwards."""
        self._check(identity, rank, weights)
        require_memory(weights)
        state = discover(weights)
        self._offer(Shard(identity, rank, state, state.take_manifest()))

    def load(
        self, identity: SourceIdentity, rank: int, weights: Model, fallback: Callable[[], object] | None = None
    ) -> LoadReport:
        """Fills `weights` in place from peers, else calls `fallback`, and then shares them.

        A failed pull may have overwritten anything that a state dict holds, so `fallback` must load all of it.
        """
        self._check(identity, rank, weights)
        if fallback is not None and not callable(fallback):
            raise SettingsError(f"fallback must be a function that loads the weights, not {fallback!r}")
        started = time.monotonic()
        try:
            state, pulled = self._pull(identity, rank, weights)
        except ModelExpressError as error:
            state, pulled, reason = None, None, str(error)
        if pulled:
            summary = pulled.summary()
        elif fallback:
            fallback()
            summary = peer_pb2.Summary(origin="storage", reason=reason, seconds=time.monotonic() - started)
        else:
            raise LoadError(f"cannot load {identity.model_name} ({identity.mx_source_id} rank {rank}): {reason}")

        if self._node.settings.server_address:
            try:
                # The fallback may have replaced tensors, so they are found anew.
                state = state or discover(weights)
                summary.bytes = state.pieces.nbytes
                self._offer(Shard(identity, rank, state, pulled.manifest if pulled else state.take_manifest(), summary))
            except ModelExpressError as error:
                log.warning("the weights are loaded but not shared: %s", error)
        log_load(identity.mx_source_id, rank, summary)
        return LoadReport(
            origin="peer" if pulled else "storage",
            reason=summary.reason,
            seconds=time.monotonic() - started,
            bytes_by_source=pulled.bytes_by_source if pulled else {},
            transport=summary.transport,
        )

    def _pull(self, identity: SourceIdentity, rank: int, weights: Model) -> tuple[Weights, Pulled]:
        require_memory(weights)
        state = discover(weights)
        for share in self._node.shares:
            if np.intersect1d(share.shard.weights.spans.address, state.spans.address).size:
                self._node.drop(share)
        sources = with_same_layout(self._node.find(identity, rank), state)
        with state.derived_restored_on_failure():
            return state, pull(sources, state, self._node.settings)

    def _offer(self, shard: Shard) -> None:
        for share in self._node.shares:
            if (share.shard.identity, share.shard.rank) == (shard.identity, shard.rank):
                self._node.drop(share)
        self._node.share(shard)

    def _check(self, identity: SourceIdentity, rank: int, weights: Model) -> None:
        if not self._node.close.still_active():
            raise SettingsError("this Peer is closed. Make a new one.")
        if not isinstance(identity, SourceIdentity):
            raise SettingsError(f"identity must be a modelexpress.SourceIdentity, not {type(identity)}")
        if not is_index(rank):
            raise SettingsError(f"rank must be a whole number of 0 or more, not {rank!r}")
        check_model(weights)
