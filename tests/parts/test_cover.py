"""Parts of any layout, matched and copied with no network."""

import contextlib
import ctypes
import random

import pytest

from modelexpress.errors import SourceError
from modelexpress.load.family.offer import list_parts
from modelexpress.parts.cover import Supplier, cover
from modelexpress.parts.feed import Feed
from modelexpress.serve.parts import PartList
from modelexpress.wire.peer_pb2 import PartsRequest
from tests.parts import toy


class Source(toy.Rank):
    def load(self):
        self.read_storage()
        self.weights = weights = self.discover_loaded()
        described = self.describe_loaded(weights), weights.pieces.parts, weights.take_manifest()
        self.parts = PartList(weights, list_parts(toy.identity_of(self.place), *described, {}))
        self.outline = described[0].outline
        return self

    def listed(self):
        return self.parts.to_wire(PartsRequest())

    @contextlib.contextmanager
    def moving(self, layer, experts):
        arrivals = self.parts.arrivals(layer, experts)
        self.parts.change(arrivals, have_arrived=False)
        yield
        self.parts.change(arrivals, have_arrived=True)


def placement(rng, total, ep, *, balanced):
    """For each rank, the experts in its slots. Only a balanced layout has redundant ones, and even ranks."""
    if balanced:
        slots = (-(-total // ep) + rng.randrange(2)) * ep
        experts = [slot % total for slot in range(slots)]
        return [tuple(experts[rank * slots // ep : (rank + 1) * slots // ep]) for rank in range(ep)]
    if rng.random() < 0.5:
        return [tuple(range(rank, total, ep)) for rank in range(ep)]
    return [tuple(range(rank * total // ep, (rank + 1) * total // ep)) for rank in range(ep)]


def shuffled(rng, total, ranks):
    slots = len(ranks[0].place.experts)
    experts = [*range(total), *(rng.randrange(total) for _ in range(slots * len(ranks) - total))]
    rng.shuffle(experts)
    return [experts[at : at + slots] for at in range(0, len(experts), slots)]


def copy_parts(target, outline, sources, lists):
    """Returns whether every part was found, and passed its check."""
    weights, description = target.prepare_parts(Feed(outline))
    suppliers = [Supplier(str(number), "", listed) for number, listed in enumerate(lists)]
    found = cover(dict(enumerate(part.signature for part in description.parts)), weights.pieces.parts, suppliers)
    if len(found.chosen) < len(description.parts):
        return False
    cut = weights.pieces
    for supplier, overlap in found.overlaps.items():
        theirs, (span, offset) = sources[int(supplier.worker_id)].weights.spans.address, overlap.places(cut)
        for n in cut.fragments_of(overlap.ours).tolist():
            ours = weights.spans.address[cut.span[n]] + cut.offset[n]
            ctypes.memmove(int(ours), int(theirs[span[n]] + offset[n]), int(cut.length[n]))
    expected = b"".join(found.chosen[index].piece_digests for index in range(len(description.parts)))
    return weights.take_manifest().piece_digests == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_target_of_any_ep_size_ends_with_exactly_its_experts_or_refuses(seed):
    """The seeds take every EP size from 1 to 64 as a target."""
    rng = random.Random(seed)
    source_ep = [1, 64, 2, 33][seed] if seed < 4 else rng.randint(1, 24)
    total, can_move = rng.randint(49 + seed, 70), seed % 2 == 1 or seed == 2
    tensors = toy.checkpoint(total, width=4, seed=seed)
    sources = [
        Source(toy.Place(held, total, can_move=can_move, width=4), read=lambda: tensors).load()
        for held in placement(rng, total, source_ep, balanced=can_move)
    ]
    everyones = [part for source in sources for part in source.listed().parts]
    for source in sources:
        source.parts.learn(everyones)
    before = [source.listed() for source in sources]
    for _ in range(3 if can_move else 0):
        toy.rearrange(sources, rng.randrange(toy.LAYERS), shuffled(rng, total, sources), Source.moving)

    for ep in range(1 + seed, 65, 16):
        place = toy.Place(rng.choice(placement(rng, total, ep, balanced=rng.random() < 0.5)), total, width=4)
        expected, outline = toy.reference(tensors, place), sources[0].outline
        target = toy.Rank(place)
        assert copy_parts(target, outline, sources, [source.listed() for source in sources])
        assert target.model.state() == expected

        # A list from before the moves gives the right experts or a refusal, and so does a replica that lacks a rank.
        assert not copy_parts(target, outline, sources, before) or target.model.state() == expected
        alive = rng.sample(sources, len(sources) - 1)
        held = [{e for s in alive for e in vars(s).get("held", {}).get(n, s.place.experts)} for n in range(toy.LAYERS)]
        is_covered = all(experts >= set(place.experts) for experts in held)
        assert copy_parts(target, outline, alive, [source.listed() for source in alive]) == is_covered
        assert not is_covered or target.model.state() == expected


@pytest.mark.parametrize("field", ["region", "size", "span", "offset", "length", "first"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-8], lambda data: data[:-1], lambda data: data[:-8] + b"\xff" * 8]
)
def test_a_list_that_points_outside_its_memory_is_refused(field, damage):
    tensors = toy.checkpoint(2)
    listed = Source(toy.Place((0, 1), 2), read=lambda: tensors).load().listed()
    setattr(listed.placement, field, damage(getattr(listed.placement, field)))
    with pytest.raises(SourceError, match="malformed"):
        Supplier("", "", listed)
