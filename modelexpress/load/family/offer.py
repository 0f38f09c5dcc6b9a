"""What a loaded rank adds to its share, so that other layouts can read it."""

import json
from collections.abc import Mapping, Sequence

import xxhash

from modelexpress import limits
from modelexpress.identity.family import family_of
from modelexpress.identity.source import SourceIdentity
from modelexpress.model.build.outline import pack
from modelexpress.parts.description import Description
from modelexpress.pieces.manifest import Manifest, scalars_to_wire
from modelexpress.registry import labels
from modelexpress.registry.convert import to_wire
from modelexpress.text import ranges
from modelexpress.wire import peer_pb2 as pb


def list_parts(
    identity: SourceIdentity,
    description: Description,
    pieces: Sequence[range],
    manifest: Manifest,
    pulled: Mapping[int, pb.Part],
) -> pb.Parts:
    """A part that was `pulled` is passed on as its source described it."""
    outline = pack(description.outline)
    listed = pb.Parts(
        can_move=description.can_move,
        identity=to_wire(identity).SerializeToString(),
        other_scalars=description.other_scalars,
        outline=outline,
        outline_digest=xxhash.xxh3_128_digest(outline.encode()),
        expert_count=description.expert_count,
    )
    for index, (part, run) in enumerate(zip(description.parts, pieces, strict=True)):
        theirs = pulled.get(index)
        listed.parts.add(
            signature=part.signature,
            layer=part.layer,
            expert=part.expert,
            piece_digests=manifest.digests_of(run),
            scalars=theirs.scalars if theirs else scalars_to_wire(description.scalars.get(part.layer, {})),
            slices=theirs.slices if theirs else part.slices,
        )
    return listed


def family_labels(identity: SourceIdentity, listed: pb.Parts, replica: str) -> dict[str, str]:
    held: dict[str, set[int]] = {}
    for part in listed.parts:
        if part.HasField("expert") and part.signature and part.expert < listed.expert_count:
            held.setdefault(part.layer, set()).add(part.expert)
    in_every_layer = sorted(set.intersection(*held.values())) if held else []
    experts = json.dumps({"count": listed.expert_count, "held": ranges(in_every_layer)})
    family = family_of(identity)
    return {
        labels.FAMILY: family.mx_source_id if family else "",
        labels.REPLICA: replica,
        labels.MOVES: "yes" if listed.can_move else "",
        labels.EXPERTS: experts if listed.expert_count and len(experts) <= limits.STRING_LENGTH else "",
    }
