"""The parts that a share holds now. Its engine may move experts between ranks while it serves."""

import copy
import dataclasses
import threading
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.overlap import Placement, as_set
from modelexpress.pieces.store import PieceStore
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.wire import peer_pb2 as pb

NO_EXPERT = 2**32 - 1


def of_same_bytes(listed: pb.Parts, pieces: Sequence[range], manifest: Manifest) -> pb.Parts | None:
    """Another share's list, for a share of the same layout. A part whose bytes are not ours is not offered."""
    if len(listed.parts) != len(pieces) or listed.version > 1:
        return None
    for part, run in zip(listed.parts, pieces, strict=True):
        if part.piece_digests != (ours := manifest.digests_of(run)):
            part.piece_digests, part.signature, part.slices = ours, b"", b""
    return listed


class PartList:
    """An expert that moves in keeps the digests that were taken when it was loaded, on whichever rank that was.

    So no reader can keep a wrong expert, even if we miss a move or hear of it late.
    """

    def __init__(self, store: PieceStore, described: pb.Parts) -> None:
        """`described` has every field but the version and the placement."""
        self._pieces, self._parts = store.pieces.parts, list(described.parts)
        self._common = pb.Parts(
            can_move=described.can_move,
            identity=described.identity,
            other_scalars=described.other_scalars,
            outline_digest=described.outline_digest,
            expert_count=described.expert_count,
            placement=Placement.of(store).to_wire(),
        )
        self._outline = described.outline
        self._version = 1
        self._moved_at = np.zeros(len(store.pieces), np.int64)  # The version in which each piece last changed.
        self._lock = threading.Lock()
        self._answers: dict[tuple[bool, bool], pb.Parts] = {}
        self._experts: dict[tuple[str, int], pb.Part] = {}  # Of the whole replica, by layer and logical expert.
        self._slots: dict[str, list[int]] = {}  # By layer: the part in each of its slots.
        for index, part in enumerate(self._parts):
            if part.HasField("expert"):
                self._slots.setdefault(part.layer, []).append(index)

    @property
    def can_move(self) -> bool:
        return self._common.can_move

    @property
    def has_moved(self) -> bool:
        return self._version > 1

    def to_wire(self, request: pb.PartsRequest) -> pb.Parts:
        """Hundreds of readers ask, so the answer is kept until something changes. The caller must not edit it."""
        with self._lock:
            if (asked := (request.outline, request.all_experts)) not in self._answers:
                parts = self._experts.values() if request.all_experts else self._parts
                outline = self._outline if request.outline else ""
                self._answers[asked] = pb.Parts(version=self._version, parts=parts, outline=outline)
                self._answers[asked].MergeFrom(self._common)
            return self._answers[asked]

    def with_bytes_of(self, store: PieceStore, manifest: Manifest) -> "PartList | None":
        """For another store of the same layout."""
        listed = of_same_bytes(copy.deepcopy(self.to_wire(pb.PartsRequest(outline=True))), self._pieces, manifest)
        if not listed:
            return None
        other = PartList(store, listed)
        other.learn(self._experts.values())
        return other

    def lost_since(self, version: int) -> int:
        return as_set(np.flatnonzero(self._moved_at > version))

    def as_it_is_now(self, manifest: Manifest) -> Manifest:
        return dataclasses.replace(manifest, piece_digests=b"".join(part.piece_digests for part in self._parts))

    def learn(self, parts: Iterable[pb.Part]) -> None:
        """Of experts that may move in."""
        with self._lock:
            self._answers = {}
            self._experts |= {(part.layer, part.expert): part for part in parts if part.HasField("expert")}

    def has_slots(self, layer: str) -> bool:
        return layer in self._slots

    def arrivals(self, layer: str, experts: Sequence[int]) -> dict[int, int]:
        """The parts that change if the layer's slots get these experts. An engine leaves alone a slot that gets -1."""
        slots = zip(self._slots.get(layer, ()), experts, strict=False)
        return {index: expert for index, expert in slots if expert not in (-1, self._parts[index].expert)}

    def change(self, arrivals: Mapping[int, int], *, have_arrived: bool) -> int:
        """Those parts are on offer again only once their new experts have arrived. Returns their pieces."""
        pieces = np.array([piece for index in arrivals for piece in self._pieces[index]], np.int64)
        with self._lock:
            self._version, self._answers = self._version + 1, {}
            self._moved_at[pieces] = self._version
            for index, expert in arrivals.items():
                layer, nbytes = self._parts[index].layer, DIGEST_BYTES * len(self._pieces[index])
                known = self._experts.get((layer, expert)) if have_arrived else None
                unknown = pb.Part(layer=layer, expert=expert, piece_digests=bytes(nbytes))
                self._parts[index] = known if known and len(known.piece_digests) == nbytes else unknown
        return as_set(pieces)
