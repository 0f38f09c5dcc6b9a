"""Shares the experts of a rank that has joined a running replica, and gets its weights from that replica's ranks."""

from modelexpress import p2p_pb2
from modelexpress.errors import LoadError
from modelexpress.identity.family import family_of
from modelexpress.load.family.members import Members
from modelexpress.load.outcomes import Wanted
from modelexpress.model.weights import Weights
from modelexpress.parts.cover import Supplier
from modelexpress.parts.division import Division
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.pull.peer_client import PeerClient
from modelexpress.registry import labels
from modelexpress.registry.convert import to_wire
from modelexpress.serve.parts import NO_EXPERT, PartList
from modelexpress.serve.share import Shard, Share
from modelexpress.wire import peer_pb2


def share_arrivals(wanted: Wanted, experts: Weights, division: Division) -> Share:
    """`experts` holds only the tensors that move with an expert. Each slot is on offer once an expert has moved in."""
    worker, identity, family = wanted.worker, wanted.identity, family_of(wanted.identity)
    suppliers = Members(worker, family).suppliers(lambda found: any(map(_is_elastic, found))) if family else []
    if not family or not (sibling := next(filter(_is_elastic, suppliers), None)):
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


def _is_elastic(supplier: Supplier) -> bool:
    identity = p2p_pb2.SourceIdentity.FromString(supplier.listed.identity)
    return "enable_elastic_ep" in identity.extra_parameters
