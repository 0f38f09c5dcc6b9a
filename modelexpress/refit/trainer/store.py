"""A trainer rank's copy of its shards, and the bundles that readers have ordered from it."""

import contextlib
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from modelexpress.errors import LimitError, RefitError
from modelexpress.identity.source import SourceIdentity
from modelexpress.model.device.accelerator import accelerator_for
from modelexpress.parts import boxes
from modelexpress.refit import packing
from modelexpress.refit.packing import Cut
from modelexpress.refit.slices import OwnedSlice, is_whole, own_part, shared_copy
from modelexpress.refit.staging import StagingMemory
from modelexpress.refit.trainer.bundle import Bundle
from modelexpress.refit.trainer.checksums import Checksums
from modelexpress.serve.worker import Worker
from modelexpress.wire import refit_pb2 as pb

# Each rollout layout takes about one copy. The limit keeps readers from using up a trainer's memory.
_MOST_COPIES, _SPARE_BYTES, _MOST_BUNDLES = 8, 64 << 20, 4096


class TrainerStore:
    """A bundle is packed and digested when it is first ordered in a version, and serves all who order the same."""

    def __init__(self, identity: SourceIdentity, rank: int, world_size: int, worker: Worker) -> None:
        self.status = pb.TrainerStatus(rank=rank, world_size=world_size)
        self.inventory = pb.Inventory()
        self._identity, self._rank, self._world_size, self._worker = identity, rank, world_size, worker
        self._lock = threading.Lock()
        self._copies: dict[OwnedSlice, torch.Tensor] = {}
        self._slices: list[OwnedSlice] = []
        self._bundles: dict[str, Bundle] = {}
        self._memory = StagingMemory(worker.settings.refit_device_bytes)
        self._base = ""
        self._group_digests: defaultdict[str, dict[str, str]] = defaultdict(dict)  # By group, then by tensor.
        self._cut_digests: dict[Cut, str] = {}

    @property
    def copies(self) -> Mapping[OwnedSlice, torch.Tensor]:
        """The next `fill` writes over them."""
        return self._copies

    def announce(self, version: str) -> None:
        self.status.upcoming = version

    def fill(self, version: str, weights: Iterable[tuple[str, Any]], base: str, repeat: int) -> None:
        self._withdraw(upcoming=version)
        try:
            with contextlib.closing(Checksums()) as checksums:
                whole_digest = self._copy(weights, checksums)
        except BaseException:
            self._withdraw()
            raise
        if (slices := list(self._copies)) != self._slices:
            self._keep_bundles({})
            self._slices, self.inventory = slices, packing.inventory_to_wire(slices)
        self._base, self._cut_digests = base, {}
        self.status = pb.TrainerStatus(
            rank=self._rank,
            world_size=self._world_size,
            version=version,
            repeat=repeat,
            publish_id=secrets.token_hex(8),
            published_ms=int(time.time() * 1000),
            inventory_digest=packing.digest(self.inventory),
            whole_digest=whole_digest,
            content_digest=self._content_digest() if self._world_size > 1 else "",
            group_digests={group: _digest_of(digests.items()) for group, digests in self._group_digests.items()},
        )

    def _content_digest(self) -> str:
        whole_slices = [(index, owned.box) for index, owned in enumerate(self._slices)]
        return _digest_of(zip(map(str, self._slices), self._digest_cuts(whole_slices), strict=True))

    def _digest_cuts(self, cuts: Sequence[Cut]) -> list[str]:
        """Every reader asks for the same, so each is digested once."""
        known = self._cut_digests
        with contextlib.closing(Checksums()) as checksums:
            for cut in set(cuts) - known.keys():
                known[cut] = checksums.of(self._block(cut))
        return [known[cut] for cut in cuts]

    def _block(self, cut: Cut) -> torch.Tensor:
        index, box = cut
        owned = self._slices[index]
        return self._copies[owned][boxes.within(box, owned.box)]

    def digests(self, request: pb.DigestsRequest) -> pb.Digests:
        with self._lock:
            self._require(request.publish_id)
            of_cuts = self._digest_cuts(self._held_cuts(request.cuts))
            return pb.Digests(of_group=self._group_digests.get(request.group), of_cuts=of_cuts)

    def _copy(self, weights: Iterable[tuple[str, Any]], checksums: Checksums) -> str:
        """Each tensor is copied before the next is asked for, since a stream may use one buffer for all."""
        spare, self._copies, wholes = self._copies, {}, []
        self._group_digests.clear()
        for name, value in weights:
            if part := own_part(name, value, self._rank, self._world_size):
                owned, tensor = part
                if owned in self._copies:
                    raise RefitError(f"{name}{boxes.text(owned.box)} is given twice")
                copy = spare.pop(owned, None)
                with torch.inference_mode():
                    self._copies[owned] = (self._memory.like(tensor) if copy is None else copy).copy_(tensor)
            if is_whole(value):
                wholes.append((name, str(value.dtype), tuple(value.shape)))
            if self._world_size > 1 and (shared := shared_copy(value)):
                self._group_digests[shared[0]][name] = checksums.of(shared[1])
        for device in {copy.device for copy in self._copies.values()}:
            accelerator_for(device).synchronize()
        return _digest_of(wholes)

    def _withdraw(self, upcoming: str = "") -> None:
        with self._lock:
            self.status = pb.TrainerStatus(rank=self._rank, world_size=self._world_size, upcoming=upcoming)
        # A bundle that nobody ordered in a whole version has lost its readers.
        self._keep_bundles({key: bundle for key, bundle in self._bundles.items() if bundle.withdraw()})

    def _keep_bundles(self, kept: dict[str, Bundle]) -> None:
        before, self._bundles = self._bundles, kept
        for key in before.keys() - kept.keys():
            before[key].close()

    def close(self) -> None:
        self._withdraw()
        self._keep_bundles({})
        self._copies = {}

    def order(self, publish_id: str, items: Sequence[pb.OrderRequest.Item]) -> list[pb.OrderResponse.Item]:
        """Empty if the cuts of a bundle are needed."""
        with self._lock:
            self._require(publish_id)
            if any(item.key not in self._bundles and not item.cuts.cuts for item in items):
                return []
            bundles = [self._bundles.get(item.key) or self._add(item) for item in items]
        answers = []
        for item, bundle in zip(items, bundles, strict=True):
            with bundle.lock:
                self._require(publish_id)
                version = self.status.version
                bundle.item = offered = bundle.item or bundle.pack(version, self._base, self._slices, self._block)
                fits = item.base and item.base == bundle.delta_base
                answers.append(offered if fits else pb.OrderResponse.Item(whole=offered.whole))
        return answers

    def _require(self, publish_id: str) -> None:
        if not publish_id or publish_id != self.status.publish_id:
            raise RefitError("it has gone on to another version")

    def _held_cuts(self, wire: pb.Cuts) -> list[Cut]:
        slices, cuts = self._slices, [(cut.owned, boxes.from_wire(cut.box)) for cut in wire.cuts]
        if not all(n < len(slices) and boxes.contains(slices[n].box, box) and all(box) for n, box in cuts):
            raise RefitError("the request names slices that it does not hold")
        return cuts

    def _add(self, item: pb.OrderRequest.Item) -> Bundle:
        cuts = self._held_cuts(item.cuts)
        if not cuts or packing.digest(item.cuts) != item.key:
            raise RefitError("the order's key does not fit its slices")
        nbytes = packing.bundle_bytes(self._slices, cuts)
        room = _MOST_COPIES * sum(copy.nbytes for copy in self._copies.values()) + _SPARE_BYTES
        if len(self._bundles) >= _MOST_BUNDLES or nbytes + sum(b.nbytes for b in self._bundles.values()) > room:
            raise LimitError(f"it serves at most {_MOST_COPIES} rollout layouts and {_MOST_BUNDLES:,} bundles at once")
        buffer = self._memory.buffer(nbytes, self._block(cuts[0]).device)
        self._bundles[item.key] = bundle = Bundle(cuts, buffer, (self._identity, self._rank), self._worker)
        return bundle


def _digest_of(items: Iterable[tuple[Any, ...]]) -> str:
    return packing.digest(repr(sorted(items)).encode())
