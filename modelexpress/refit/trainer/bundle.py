"""The slices that some rollout ranks have ordered, packed into memory that is registered once for all versions."""

import contextlib
import threading
from collections.abc import Callable, Sequence

import torch

from modelexpress.identity.source import SourceIdentity
from modelexpress.model.memory import host_buffer
from modelexpress.model.weights import Weights
from modelexpress.refit import delta, packing
from modelexpress.refit.packing import Cut
from modelexpress.refit.slices import OwnedSlice
from modelexpress.serve.share import Shard, Share
from modelexpress.serve.worker import Worker
from modelexpress.wire import refit_pb2 as pb


class Bundle:
    def __init__(self, cuts: list[Cut], buffer: torch.Tensor, owner: tuple[SourceIdentity, int], worker: Worker):
        self.cuts, self.nbytes, self.lock = cuts, len(buffer), threading.Lock()
        self.item: pb.OrderResponse.Item | None = None  # Set while it is on offer.
        self.delta_base = ""  # The digest of the bytes that the item's delta applies to.
        self._buffer, self._weights = buffer, Weights({"bundle": buffer}, {})
        self._owner, self._worker = owner, worker
        self._version = self._digest = ""
        self._offers = contextlib.ExitStack()
        worker.transports.agents.keep(self._weights)

    def pack(
        self, version: str, base: str, slices: Sequence[OwnedSlice], block: Callable[[Cut], torch.Tensor]
    ) -> pb.OrderResponse.Item:
        """A bundle on a device has no delta, since making one would bring it to the host."""
        has_base = bool(base) and self._version == base and self._buffer.is_cpu
        self._version = self.delta_base = ""
        new, changes = host_buffer(self.nbytes) if has_base else self._buffer, None
        with torch.inference_mode():
            for cut, view in zip(self.cuts, packing.views(new, slices, self.cuts), strict=True):
                view.copy_(block(cut))
            if has_base:
                changes = delta.encode(self._buffer, new)
                self._buffer.copy_(new)
        item = pb.OrderResponse.Item(whole=self._offer(self._weights))
        if changes is not None:
            self._offers.callback((weights := Weights({"bundle": changes}, {})).release)
            item.delta.CopyFrom(self._offer(weights))
            self.delta_base = self._digest
        self._version, self._digest = version, packing.digest(item.whole.piece_digests)
        return item

    def _offer(self, weights: Weights) -> pb.OrderResponse.Offer:
        shard = Shard(*self._owner, weights, weights.take_manifest())
        share = Share(shard, self._worker)
        self._offers.callback(share.withdraw)
        endpoint, leases = share.relay()
        leases.set_have((1 << shard.manifest.count) - 1)
        return pb.OrderResponse.Offer(
            worker_id=shard.worker_id,
            endpoint=endpoint,
            bytes=weights.pieces.nbytes,
            piece_digests=shard.manifest.piece_digests,
            is_on_device=weights.regions[0].is_staged,
        )

    def withdraw(self) -> bool:
        """Whether it was on offer."""
        with self.lock:
            self._offers.close()
            item, self.item = self.item, None
            return item is not None

    def close(self) -> None:
        self._worker.transports.agents.release(self._weights)
        self._weights.release()
