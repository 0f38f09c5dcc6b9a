"""A trainer rank's copy of its shards, and the parcels that readers have ordered from it."""

import contextlib
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from modelexpress.errors import LimitError, RefitError
from modelexpress.identity.source import SourceIdentity
from modelexpress.peer.node import Node
from modelexpress.peer.share import Shard, Share
from modelexpress.refit import boxes, delta, packing
from modelexpress.refit.checksums import Checksums
from modelexpress.refit.packing import Cut
from modelexpress.refit.slices import Holding, is_whole, own_part, shared_copy
from modelexpress.transport.choice import serving_agent
from modelexpress.weights.memory import host_buffer
from modelexpress.weights.weights import Weights
from modelexpress.wire import refit_pb2 as pb

# Each rollout layout takes about one copy. The limit keeps readers from using up a trainer's memory.
_MOST_COPIES, _SPARE_BYTES, _MOST_PARCELS = 8, 64 << 20, 4096


class _Parcel:
    def __init__(self, cuts: list[Cut], nbytes: int) -> None:
        self.cuts, self.nbytes = cuts, nbytes
        self.lock = threading.Lock()
        self.buffer: torch.Tensor | None = None
        self.version = self.digest = self.delta_base = ""
        self.item: pb.OrderResponse.Item | None = None  # Set while it is on offer.
        self.offers = contextlib.ExitStack()

    def withdraw(self) -> bool:
        """Whether it was on offer."""
        with self.lock:
            self.offers.close()
            item, self.item = self.item, None
            return item is not None


class Depot:
    """A parcel is packed and digested when it is first ordered in a version, and serves all who order the same."""

    def __init__(self, identity: SourceIdentity, rank: int, world_size: int, node: Node) -> None:
        self.status = pb.TrainerStatus(rank=rank, world_size=world_size)
        self.inventory = pb.Inventory()
        self._identity, self._rank, self._world_size, self._node = identity, rank, world_size, node
        self._agent = serving_agent(node.settings)
        self._lock = threading.Lock()
        self._copies: dict[Holding, torch.Tensor] = {}
        self._holdings: list[Holding] = []
        self._parcels: dict[str, _Parcel] = {}
        self._base = ""
        self._group_digests: defaultdict[str, dict[str, str]] = defaultdict(dict)  # By group, then by tensor.
        self._cut_digests: dict[Cut, str] = {}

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
        if (holdings := list(self._copies)) != self._holdings:
            self._holdings, self._parcels, self.inventory = holdings, {}, packing.inventory_to_wire(holdings)
        self._base, self._cut_digests = base, {}
        self.status = pb.TrainerStatus(
            rank=self._rank,
            world_size=self._world_size,
            version=version,
            repeat=repeat,
            edition=secrets.token_hex(8),
            published_ms=int(time.time() * 1000),
            inventory_digest=packing.digest(self.inventory),
            whole_digest=whole_digest,
            content_digest=self._content_digest() if self._world_size > 1 else "",
            group_digests={group: _digest_of(digests.items()) for group, digests in self._group_digests.items()},
        )

    def _content_digest(self) -> str:
        whole_holdings = [(index, holding.box) for index, holding in enumerate(self._holdings)]
        return _digest_of(zip(map(str, self._holdings), self._digest_cuts(whole_holdings), strict=True))

    def _digest_cuts(self, cuts: Sequence[Cut]) -> list[str]:
        """Every reader asks for the same, so each is digested once."""
        known, checksums = self._cut_digests, Checksums()
        for cut in set(cuts) - known.keys():
            known[cut] = checksums.of(self._block(cut))
        return [known[cut] for cut in cuts]

    def _block(self, cut: Cut) -> torch.Tensor:
        index, box = cut
        holding = self._holdings[index]
        return self._copies[holding][boxes.within(box, holding.box)]

    def digests(self, request: pb.DigestsRequest) -> pb.Digests:
        with self._lock:
            self._require(request.edition)
            of_cuts = self._digest_cuts(self._held_cuts(request.cuts))
            return pb.Digests(of_group=self._group_digests.get(request.group), of_cuts=of_cuts)

    def _copy(self, weights: Iterable[tuple[str, Any]], checksums: Checksums) -> str:
        """Each tensor is copied before the next is asked for, since a stream may use one buffer for all."""
        spare, self._copies, wholes = self._copies, {}, []
        self._group_digests.clear()
        for name, value in weights:
            if part := own_part(name, value, self._rank, self._world_size):
                holding, tensor = part
                if holding in self._copies:
                    raise RefitError(f"{name}{boxes.text(holding.box)} is given twice")
                copy = spare.pop(holding, None)
                with torch.inference_mode():
                    self._copies[holding] = (_like(tensor) if copy is None else copy).copy_(tensor)
            if is_whole(value):
                wholes.append((name, str(value.dtype), tuple(value.shape)))
            if self._world_size > 1 and (shared := shared_copy(value)):
                self._group_digests[shared[0]][name] = checksums.of(shared[1])
        return _digest_of(wholes)

    def _withdraw(self, upcoming: str = "") -> None:
        with self._lock:
            self.status = pb.TrainerStatus(rank=self._rank, world_size=self._world_size, upcoming=upcoming)
        # A parcel that nobody ordered in a whole version has lost its readers.
        self._parcels = {key: parcel for key, parcel in self._parcels.items() if parcel.withdraw()}

    def close(self) -> None:
        self._withdraw()
        self._parcels, self._copies = {}, {}
        if self._agent:
            self._agent.close()

    def order(self, edition: str, items: Sequence[pb.OrderRequest.Item]) -> list[pb.OrderResponse.Item]:
        """Empty if the cuts of a parcel are needed."""
        with self._lock:
            self._require(edition)
            if any(item.key not in self._parcels and not item.cuts.cuts for item in items):
                return []
            parcels = [self._parcels.get(item.key) or self._add(item) for item in items]
        answers = []
        for item, parcel in zip(items, parcels, strict=True):
            with parcel.lock:
                self._require(edition)
                parcel.item = offered = parcel.item or self._pack(parcel)
                fits = item.base and item.base == parcel.delta_base
                answers.append(offered if fits else pb.OrderResponse.Item(whole=offered.whole))
        return answers

    def _require(self, edition: str) -> None:
        if not edition or edition != self.status.edition:
            raise RefitError("it has gone on to another version")

    def _held_cuts(self, wire: pb.Cuts) -> list[Cut]:
        holdings, cuts = self._holdings, [(cut.holding, boxes.from_wire(cut.box)) for cut in wire.cuts]
        if not all(n < len(holdings) and boxes.contains(holdings[n].box, box) and all(box) for n, box in cuts):
            raise RefitError("the request names slices that it does not hold")
        return cuts

    def _add(self, item: pb.OrderRequest.Item) -> _Parcel:
        cuts = self._held_cuts(item.cuts)
        if packing.digest(item.cuts) != item.key:
            raise RefitError("the order's key does not fit its slices")
        parcel = _Parcel(cuts, packing.parcel_bytes(self._holdings, cuts))
        room = _MOST_COPIES * sum(copy.nbytes for copy in self._copies.values()) + _SPARE_BYTES
        if len(self._parcels) >= _MOST_PARCELS or sum(p.nbytes for p in [*self._parcels.values(), parcel]) > room:
            raise LimitError(f"it serves at most {_MOST_COPIES} rollout layouts and {_MOST_PARCELS:,} parcels at once")
        self._parcels[item.key] = parcel
        return parcel

    def _pack(self, parcel: _Parcel) -> pb.OrderResponse.Item:
        old, base = parcel.buffer, parcel.digest if self._base and parcel.version == self._base else ""
        parcel.version = parcel.delta_base = ""
        parcel.buffer = new = host_buffer(parcel.nbytes) if old is None or base else old
        with torch.inference_mode():
            for cut, view in zip(parcel.cuts, packing.views(new, self._holdings, parcel.cuts), strict=True):
                view.copy_(self._block(cut))
        item = pb.OrderResponse.Item(whole=self._offer(parcel, new))
        if base and old is not None and (changes := delta.encode(old, new)) is not None:
            item.delta.CopyFrom(self._offer(parcel, changes))
            parcel.delta_base = base
        parcel.version, parcel.digest = self.status.version, packing.digest(item.whole.piece_digests)
        return item

    def _offer(self, parcel: _Parcel, buffer: torch.Tensor) -> pb.OrderResponse.Offer:
        weights = Weights({"parcel": buffer}, {})
        parcel.offers.callback(weights.release)
        shard = Shard(self._identity, self._rank, weights, weights.take_manifest())
        share = Share(shard, self._node.registry, self._node.settings, self._agent)
        parcel.offers.callback(share.withdraw)
        endpoint, leases = share.relay()
        leases.set_have((1 << shard.manifest.count) - 1)
        return pb.OrderResponse.Offer(
            worker_id=shard.worker_id, endpoint=endpoint, bytes=len(buffer), piece_digests=shard.manifest.piece_digests
        )


def _digest_of(items: Iterable[tuple[Any, ...]]) -> str:
    return packing.digest(repr(sorted(items)).encode())


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
