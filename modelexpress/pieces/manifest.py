"""The content of a layout: a digest for each piece, and the scalars. The first source takes it; others pass it on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import xxhash

from modelexpress import limits
from modelexpress.errors import SourceError
from modelexpress.pieces.xxh3 import DIGEST_BYTES
from modelexpress.wire import peer_pb2

Scalar = bool | int | float | None
Place = tuple[str, str]  # The path of the object that holds a scalar, and its name there.

_SCALAR_FIELDS = {bool: "flag", int: "integer", float: "real"}


@dataclass(frozen=True)
class Manifest:
    layout_digest: str
    piece_digests: bytes
    scalars: Mapping[Place, Scalar]

    @property
    def count(self) -> int:
        return len(self.piece_digests) // DIGEST_BYTES

    def __getitem__(self, piece: int) -> bytes:
        return self.piece_digests[piece * DIGEST_BYTES : (piece + 1) * DIGEST_BYTES]

    def digests_of(self, pieces: range) -> bytes:
        return self.piece_digests[pieces.start * DIGEST_BYTES : pieces.stop * DIGEST_BYTES]

    @cached_property
    def id(self) -> str:
        """Two storage loads may differ in padding, so one pull uses only sources with one manifest id."""
        text = f"{self.layout_digest}{sorted(self.scalars.items())!r}"
        return xxhash.xxh3_128_hexdigest(text.encode() + self.piece_digests)

    def to_wire(self) -> peer_pb2.Manifest:
        limits.check("the number of pieces", self.count, limits.PIECES)
        limits.check("the number of scalars", len(self.scalars), limits.SCALARS)
        scalars = scalars_to_wire(self.scalars)
        return peer_pb2.Manifest(layout_digest=self.layout_digest, piece_digests=self.piece_digests, scalars=scalars)

    @classmethod
    def from_wire(cls, message: peer_pb2.Manifest) -> "Manifest":
        if len(message.piece_digests) % DIGEST_BYTES:
            raise SourceError("its manifest is malformed: a digest is cut short")
        limits.check("its number of pieces", len(message.piece_digests) // DIGEST_BYTES, limits.PIECES, SourceError)
        limits.check("its number of scalars", len(message.scalars), limits.SCALARS, SourceError)
        return cls(message.layout_digest, message.piece_digests, scalars_from_wire(message.scalars))


def scalars_to_wire(scalars: Mapping[Place, Scalar]) -> list[peer_pb2.Scalar]:
    messages = []
    for (owner, key), value in scalars.items():
        messages.append(message := peer_pb2.Scalar(owner=owner, key=key))
        if value is not None:
            setattr(message, _SCALAR_FIELDS[type(value)], value)
    return messages


def scalars_from_wire(messages: Iterable[peer_pb2.Scalar]) -> dict[Place, Scalar]:
    fields = ((scalar, scalar.WhichOneof("value")) for scalar in messages)
    return {(scalar.owner, scalar.key): getattr(scalar, field) if field else None for scalar, field in fields}
