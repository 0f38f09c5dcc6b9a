"""Shares the experts of a rank that has joined a running replica, and gets its weights from that replica's ranks."""

import dataclasses

from modelexpress import p2p_pb2
from modelexpress.errors import LoadError
from modelexpress.identity.family import family_of
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.family.members import Members
from modelexpress.load.outcomes import Wanted
from modelexpress.model.weights import Weights
from modelexpress.parts.cover import Supplier
from modelexpress.parts.division import Division
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.pull.peer_client import PeerClient
from modelexpress.registry import labels
from modelexpress.registry.convert import from_wire, to_wire
from modelexpress.serve.parts import NO_EXPERT, PartList
from modelexpress.serve.share import Shard, Share
from modelexpress.wire import peer_pb2


def share_arrivals(wanted: Wanted, experts: Weights, division: Division) -> Share:
    """`experts` holds only the tensors that move with an expert. Each slot is on offer once an expert has moved in."""
    worker, identity, family = wanted.worker, wanted.identity, family_of(wanted.identity)

    def is_sibling(supplier: Supplier) -> bool:
        theirs = from_wire(p2p_pb2.SourceIdentity.FromString(supplier.listed.identity))
        return _at_any_size(theirs) == _at_any_size(identity)

    suppliers = Members(worker, family).suppliers(lambda found: any(map(is_sibling, found))) if family else []
    if not family or not (sibling := next(filter(is_sibling, suppliers), None)):
        raise LoadError("no rank of its replica shares, so the digests of its experts are not known")
    listed = PeerClient(sibling.worker_id, sibling.endpoint, worker.trust).parts(outline=True, all_experts=True)
    known = list(listed.parts)
    listed.ClearField("parts")
    listed.identity = to_wire(identity).SerializeToString()
    for part, pieces in zip(division.parts, experts.pieces.parts, strict=True):
        listed.parts.add(layer=part.layer, expert=NO_EXPERT, piece_digests=bytes(DIGEST_BYTES * len(pieces)))
    parts = PartList(experts, listed)
    parts.learn(known)
    parts.change({}, have_arrived=False)  # It has never been a whole copy.
    manifest = parts.as_it_is_now(Manifest(experts.layout.digest, b"", {}))
    notes = {labels.FAMILY: family.mx_source_id, labels.MOVES: "yes"}
    shard = Shard(identity, wanted.rank, experts, manifest, notes=notes, parts=parts)
    return worker.offer(shard, peer_pb2.Summary(origin="replica", bytes=experts.pieces.nbytes))


def _at_any_size(identity: SourceIdentity) -> SourceIdentity:
    """Without what a resize changes. Another replica of the family, with other kernels, has other digests."""
    resized = "data_parallel_size", "num_redundant_experts"
    kept = {name: value for name, value in identity.extra_parameters.items() if name not in resized}
    return dataclasses.replace(identity, expert_parallel_size=0, extra_parameters=kept)
