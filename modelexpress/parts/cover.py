"""Finds, for each of our parts, the sources that hold the same."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from modelexpress.errors import SourceError
from modelexpress.pieces.cutting import between
from modelexpress.pieces.fragments import running_total
from modelexpress.pieces.overlap import Overlap, Placement
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.wire import peer_pb2 as pb


class Supplier:
    """A source, and the parts that it has said it holds."""

    def __init__(self, worker_id: str, endpoint: str, listed: pb.Parts) -> None:
        self.worker_id, self.endpoint, self.listed = worker_id, endpoint, listed
        self.parts = list(listed.parts)
        self.signatures = [part.signature for part in self.parts]
        self.digests = [part.piece_digests for part in self.parts]
        self.placement = Placement.from_wire(listed.placement)
        counts, odd = np.divmod(np.fromiter(map(len, self.digests), np.int64), DIGEST_BYTES)
        self.first = running_total(counts)  # Each part's first piece, and then their number.
        if odd.any() or self.first[-1] != self.placement.first.size - 1:
            raise SourceError("its list of parts is malformed: the digests do not fit the pieces")

    def overlap(self, ours: Sequence[int] | np.ndarray, theirs: Sequence[int] | np.ndarray) -> Overlap:
        pieces = np.asarray(ours, np.int64), np.asarray(theirs, np.int64)
        return Overlap(*pieces, self.placement, self.listed.version, self.listed.can_move)


class Cover(NamedTuple):
    chosen: dict[int, pb.Part]  # By the number of our part. Its digests are those that we will check against.
    overlaps: dict[Supplier, Overlap]


def cover(wanted: Mapping[int, bytes], pieces: Sequence[range], suppliers: Sequence[Supplier]) -> Cover:
    """`wanted` has the signatures of some of our parts, and `pieces` has the pieces of each part.

    Two storage loads may differ in padding, so a part comes only from sources that agree with its first supplier.
    """
    by_signature = defaultdict(list)  # With redundant experts, several of our slots may want the same.
    for index, signature in wanted.items():
        if signature:
            by_signature[signature].append(index)
    starts = np.array([run.start for run in pieces], np.int64)
    chosen: dict[int, pb.Part] = {}
    digests: dict[int, bytes] = {}
    overlaps = {}
    for supplier in suppliers:
        pairs = {}
        for theirs, signature in enumerate(supplier.signatures):
            for ours in by_signature.get(signature, ()):
                offered = supplier.digests[theirs]
                if ours not in chosen and len(offered) == DIGEST_BYTES * len(pieces[ours]):
                    chosen[ours], digests[ours] = supplier.parts[theirs], offered
                if digests.get(ours) == offered:
                    pairs[ours] = theirs
        if pairs:
            ours_all, theirs_all = np.array(list(pairs)), np.array(list(pairs.values()))
            first, end = supplier.first[theirs_all], supplier.first[theirs_all + 1]
            our_pieces = between(starts[ours_all], starts[ours_all] + end - first)
            overlaps[supplier] = supplier.overlap(our_pieces, between(first, end))
    return Cover(chosen, overlaps)
