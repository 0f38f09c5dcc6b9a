"""Memory for one group of a rollout rank's slices, with a part for each trainer rank that supplies it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from modelexpress.errors import LoadError, RefitError, SourceError
from modelexpress.identity.source import SourceIdentity
from modelexpress.model.device.accelerator import HOST
from modelexpress.model.memory import host_buffer
from modelexpress.model.weights import Weights
from modelexpress.parts.boxes import Box
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.overlap import Overlap
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.pull.loop import Pull
from modelexpress.pull.peer_client import PeerClient
from modelexpress.pull.progress import Receipts
from modelexpress.refit import delta, packing
from modelexpress.refit.names import Publication
from modelexpress.refit.packing import Cut
from modelexpress.refit.run.catalog import Catalog
from modelexpress.refit.run.run import Version
from modelexpress.refit.staging import StagingMemory
from modelexpress.serve.share import Shard
from modelexpress.serve.worker import Worker
from modelexpress.threads import on_each
from modelexpress.wire import refit_pb2 as pb

_Offers = Mapping[int, pb.OrderResponse.Offer]  # By the trainer's rank, as all the mappings here.
Buffers = dict[int, torch.Tensor]
Place = Callable[[Mapping[int, int]], Buffers]  # Finds memory of these sizes.


def side_by_side(sizes: Mapping[int, int], allocate: Callable[[int], torch.Tensor] = host_buffer) -> Buffers:
    padded = [size + -size % 64 for size in sizes.values()]
    slots = allocate(sum(padded)).split(padded) if padded else ()
    return {rank: slot[:size] for (rank, size), slot in zip(sizes.items(), slots, strict=True)}


def staged(memory: StagingMemory, worker: Worker, sizes: Mapping[int, int]) -> Buffers:
    """On the worker's device for as many as the budget allows."""
    placed = {rank: memory.on_device(size, device_of(worker)) for rank, size in sizes.items()}
    on_device = {rank: buffer for rank, buffer in placed.items() if buffer is not None}
    return side_by_side({rank: size for rank, size in sizes.items() if rank not in on_device}) | on_device


def device_of(worker: Worker) -> torch.device:
    return HOST if worker.device.is_host else torch.device(worker.device.kind, worker.device.index)


class _Parts:
    def __init__(self, buffers: Mapping[int, torch.Tensor]) -> None:
        self.ranks, self.buffers = sorted(buffers), buffers
        named = {f"the bundle of trainer rank {rank:6}": buffer for rank, buffer in self.buffers.items()}
        self.weights = Weights(named, {}, apart=True)
        spans = self.weights.spans.views[:, 1].tolist()
        self._spans = dict(zip(self.ranks, spans, strict=True))
        self.pieces = {rank: self.weights.pieces.parts[span] for rank, span in self._spans.items()}

    def overlap(self, rank: int, offer: pb.OrderResponse.Offer) -> Overlap:
        return Overlap.of_span(self.weights, self._spans[rank], is_staged=offer.is_on_device)

    def manifest(self, offers: _Offers) -> Manifest:
        for rank, pieces in self.pieces.items():
            if len(offers[rank].piece_digests) != DIGEST_BYTES * len(pieces):
                raise RefitError(f"the bundle of trainer rank {rank} does not fit the order")
        in_order = sorted(self.ranks, key=self._spans.__getitem__)
        return Manifest(self.weights.layout.digest, b"".join(offers[rank].piece_digests for rank in in_order), {})


class ReceiveBuffer:
    """Ranks with equal groups have equal manifests, and so form a swarm."""

    def __init__(self, catalog: Catalog, cuts: Mapping[int, list[Cut]], worker: Worker, place: Place) -> None:
        self._catalog, self._cuts, self._worker = catalog, cuts, worker
        sizes = {rank: packing.bundle_bytes(catalog.slices[rank], cuts[rank]) for rank in sorted(cuts)}
        self._parts = _Parts(place(sizes))
        self.store = self._parts.weights
        wire = {rank: packing.cuts_to_wire(cuts[rank]) for rank in cuts}
        self._items = {rank: pb.OrderRequest.Item(key=packing.digest(wire[rank]), cuts=wire[rank]) for rank in cuts}
        self._held: Manifest | None = None
        self._relays = contextlib.ExitStack()
        self.nbytes = self._parts.weights.pieces.nbytes

    def blocks(self) -> Iterator[tuple[str, Box, torch.Tensor]]:
        for rank, cuts in self._cuts.items():
            slices = self._catalog.slices[rank]
            for (index, box), view in zip(cuts, packing.views(self._parts.buffers[rank], slices, cuts), strict=True):
                yield slices[index].name, box, view

    def orders(self) -> Mapping[int, pb.OrderRequest.Item]:
        for rank, item in self._items.items():
            held = self._held if self._parts.buffers[rank].is_cpu else None  # Deltas are applied on the host.
            item.base = packing.digest(b"".join(held[piece] for piece in self._parts.pieces[rank])) if held else ""
        return self._items

    def pull(self, publication: Publication, answers: Mapping[int, pb.OrderResponse.Item]) -> tuple[Counter[str], int]:
        """The bytes by source, and how many of them were deltas."""
        self.withdraw()
        parts, before, self._held = self._parts, self._held, None
        wholes = {rank: answer.whole for rank, answer in answers.items()}
        manifest = parts.manifest(wholes)
        likely = {piece for piece in range(manifest.count) if before and before[piece] == manifest[piece]}
        received: Counter[str] = Counter()
        if deltas := {rank: a.delta for rank, a in answers.items() if self._can_apply(rank, a.delta)}:
            changes = _Parts(side_by_side({rank: deltas[rank].bytes for rank in sorted(deltas)}))
            self._relays.callback(changes.weights.release)
            self._worker.transports.agents.lend(parts.weights, changes.weights)
            with contextlib.suppress(RefitError):  # The whole bundles may yet come.
                self._fill(publication, changes, changes.manifest(deltas), deltas, {}, received)
                for rank, changed in changes.buffers.items():
                    delta.apply(changed, parts.buffers[rank])
                    likely.update(parts.pieces[rank])
        delta_bytes = received.total()
        # Whatever a delta has left wrong is pulled like any other piece.
        found = zip(likely, parts.weights.digests(list(likely)), strict=True)
        in_place = {piece: (digest, "", "") for piece, digest in found if digest == manifest[piece]}
        self._fill(publication, parts, manifest, wholes, in_place, received)
        self._held = manifest
        return received, delta_bytes

    def _can_apply(self, rank: int, changes: pb.OrderResponse.Offer) -> bool:
        return 0 < changes.bytes <= len(bundle := self._parts.buffers[rank]) and bundle.is_cpu

    def _fill(
        self,
        publication: Publication,
        parts: _Parts,
        manifest: Manifest,
        offers: _Offers,
        receipts: Receipts,
        received: Counter[str],
    ) -> None:
        trust = self._worker.trust
        identity = SourceIdentity(model_name=publication.run, revision=publication.revision)
        sources = [PeerClient(o.worker_id, o.endpoint, trust, parts.overlap(rank, o)) for rank, o in offers.items()]
        names = {offer.worker_id: f"trainer rank {rank}" for rank, offer in offers.items()}
        failures: dict[str, str] = {}
        try:
            if len(receipts) < manifest.count:
                pull = Pull(Shard(identity, 0, parts.weights, manifest), sources, receipts, failures, self._worker)
                if relay := pull.run()[1]:
                    self._relays.callback(relay.withdraw)  # Kept for slower ranks, until the next version.
            lacking = [offers[r].worker_id for r in parts.ranks if not receipts.keys() >= set(parts.pieces[r])]
            if lost := [name for name in lacking if name in failures]:
                raise RefitError(f"{names[lost[0]]}: {failures[lost[0]]}")
            if lacking:
                raise RefitError(f"{names[lacking[0]]} did not send its pieces in time")
        except LoadError as error:
            raise RefitError(str(error)) from None
        finally:
            for piece, (_, source, _) in receipts.items():
                if source:
                    received[names.get(source, source)] += parts.weights.pieces.size[piece]

    def withdraw(self) -> None:
        self._relays.close()

    def close(self) -> None:
        self.withdraw()
        self._worker.transports.agents.release(self.store)
        self.store.release()


def fetch(version: Version, buffers: Sequence[ReceiveBuffer]) -> tuple[Counter[str], int]:
    """Fills the buffers side by side. Returns the bytes by source, and how many of them were deltas."""
    orders = {buffer: buffer.orders() for buffer in buffers}
    answers: dict[ReceiveBuffer, dict[int, pb.OrderResponse.Item]] = {buffer: {} for buffer in buffers}

    def order_from(rank: int) -> None:
        served = [buffer for buffer in buffers if rank in orders[buffer]]
        try:
            items = version.clients[rank].order(version.publish_ids[rank], [orders[each][rank] for each in served])
        except SourceError as error:
            raise RefitError(f"trainer rank {rank}: {error}") from None
        for buffer, item in zip(served, items, strict=True):
            answers[buffer][rank] = item

    on_each(order_from, {rank for ranks in orders.values() for rank in ranks})
    results = on_each(lambda buffer: buffer.pull(version.publication, answers[buffer]), buffers)
    return sum((received for received, _ in results), Counter[str]()), sum(size for _, size in results)
