"""Refuses a version whose ranks disagree, since a reader would mix their bytes."""

from collections import defaultdict
from collections.abc import Sequence

from modelexpress.errors import RefitError
from modelexpress.parts import boxes
from modelexpress.refit.packing import Cut
from modelexpress.refit.run.catalog import Catalog
from modelexpress.refit.run.trainer_client import TrainerClient
from modelexpress.text import ranges
from modelexpress.threads import on_each
from modelexpress.wire.refit_pb2 import TrainerStatus

Answers = Sequence[tuple[TrainerClient, TrainerStatus]]  # By rank.


def require_one_publication(answers: Answers) -> None:
    statuses = [status for _, status in answers]
    first_digests = [item for status in statuses for item in status.first_digests.items()]
    now = {status.rank: status.content_digest for status in statuses}
    if changed := sorted({rank for rank, digest in first_digests if now.get(rank) != digest}):
        raise RefitError(
            f"trainer rank {ranges(changed)} has restarted and reused the name for other bytes. "
            "Publish under a new name on every rank."
        )


def require_equal_copies(answers: Answers) -> None:
    """Each rank serves only a part of a tensor that several ranks have, so their copies must be equal."""
    if others := [status.rank for _, status in answers if status.whole_digest != answers[0][1].whole_digest]:
        raise RefitError(
            f"trainer rank {ranges(others)} was given other whole tensors than rank 0. "
            "Give a whole tensor to every rank, or pass it as a Slice."
        )
    first_in_group: dict[str, tuple[TrainerClient, TrainerStatus]] = {}
    for client, status in answers:
        for group, digest in status.group_digests.items():
            first_client, first = first_in_group.setdefault(group, (client, status))
            if digest == first.group_digests[group]:
                continue
            ours = client.digests(status.publish_id, group=group).of_group
            theirs = first_client.digests(first.publish_id, group=group).of_group
            if different := sorted(name for name in ours if name in theirs and ours[name] != theirs[name]):
                raise RefitError(
                    f"{different[0]} differs between trainer ranks {first.rank} and {status.rank}, which were given "
                    "it as copies of one tensor. Pass a rank's own shard as a Slice, and give a tensor that "
                    "differs by rank to one rank only, as a Slice."
                )


def require_equal_overlaps(answers: Answers, catalog: Catalog) -> None:
    cuts: defaultdict[int, list[Cut]] = defaultdict(list)
    for _, box, places in catalog.overlaps:
        for rank, index in places:
            cuts[rank].append((index, box))
    found = on_each(lambda rank: answers[rank][0].digests(answers[rank][1].publish_id, cuts=cuts[rank]).of_cuts, cuts)
    digests = dict(zip(cuts, map(iter, found), strict=True))
    for name, box, places in catalog.overlaps:
        by_digest = {next(digests[rank]): rank for rank, _ in places}
        if len(by_digest) > 1:
            first, second, *_ = by_digest.values()
            raise RefitError(
                f"{name}{boxes.text(box)} differs between trainer ranks {first} and {second}, whose slices both "
                "hold it. Check their offsets."
            )
