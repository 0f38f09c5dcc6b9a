"""Host memory for one group of a rollout rank's slices, with a part for each trainer rank that supplies it."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from modelexpress.errors import LoadError, RefitError
from modelexpress.identity.source import SourceIdentity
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
from modelexpress.serve.share import Shard
from modelexpress.serve.worker import Worker
from modelexpress.wire import refit_pb2 as pb

_Offers = Mapping[int, pb.OrderResponse.Offer]  # By the trainer's rank, as all the mappings here.


class _Parts:
    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.ranks = sorted(sizes)
        padded = [sizes[rank] + -sizes[rank] % 64 for rank in self.ranks]
        slots = host_buffer(sum(padded)).split(padded)
        self.buffers = {rank: slot[: sizes[rank]] for rank, slot in zip(self.ranks, slots, strict=True)}
        named = {f"the bundle of trainer rank {rank:6}": buffer for rank, buffer in self.buffers.items()}
        self.weights = Weights(named, {}, apart=True)
        self.pieces = dict(zip(self.ranks, self.weights.pieces.parts, strict=True))
        self.overlaps = {rank: Overlap.of_span(self.weights, span) for span, rank in enumerate(self.ranks)}

    def manifest(self, offers: _Offers) -> Manifest:
        for rank, pieces in self.pieces.items():
            if len(offers[rank].piece_digests) != DIGEST_BYTES * len(pieces):
                raise RefitError(f"the bundle of trainer rank {rank} does not fit the order")
        return Manifest(self.weights.layout.digest, b"".join(offers[r].piece_digests for r in self.ranks), {})


class ReceiveBuffer:
    """Ranks with equal groups have equal manifests, and so form a swarm."""

    def __init__(self, catalog: Catalog, cuts: Mapping[int, list[Cut]], worker: Worker) -> None:
        self._catalog, self._cuts, self._worker = catalog, cuts, worker
        self._parts = _Parts({rank: packing.bundle_bytes(catalog.slices[rank], cuts[rank]) for rank in cuts})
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
            held = self._held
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
        if deltas := {rank: a.delta for rank, a in answers.items() if 0 < a.delta.bytes <= len(parts.buffers[rank])}:
            changes = _Parts({rank: offer.bytes for rank, offer in deltas.items()})
            self._relays.callback(changes.weights.release)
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
        sources = [PeerClient(offers[r].worker_id, offers[r].endpoint, trust, parts.overlaps[r]) for r in parts.ranks]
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
        self._parts.weights.release()
