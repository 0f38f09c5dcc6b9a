"""Gives each part a signature. Two parts with one signature, in one family, hold the same weights in the same form.

It covers what the part was made from, the form of its tensors, its kernels and the hardware. Of a rank's place, it
covers only the tp split, and only outside the experts. The rest counts through what it makes a rank load.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from modelexpress.model.contents import join
from modelexpress.model.weights import Weights
from modelexpress.parts import slices
from modelexpress.parts.description import Described, Description, forms_of
from modelexpress.parts.division import Division, Part
from modelexpress.parts.reading import Loaded, Reading, by_row, storage_digests
from modelexpress.parts.slices import HeldSlice
from modelexpress.pieces.layout import LAYOUT_VERSION
from modelexpress.pieces.manifest import Place, Scalar


class Rules(NamedTuple):
    """What an engine adds."""

    facts: Mapping[str, str]  # Those that hold for the whole model.
    back_ends: Mapping[str, str]  # By path.
    per_rank: str  # Matches the paths of values that describe a rank's place, and not its bytes.
    can_move: bool  # Whether it moves experts while serving.
    tp_split: tuple[int, int]  # The size of this rank's tp group, and its rank in that.


def describe(weights: Weights, division: Division, reading: Reading, rules: Rules) -> Description:
    return _Describer(weights, division, reading, rules).run()


def _digest(*things: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(things).encode())


class _Describer:
    def __init__(self, weights: Weights, division: Division, reading: Reading, rules: Rules) -> None:
        self._weights, self._division, self._reading, self._rules = weights, division, reading, rules
        self._tensors = dict(zip(weights.layout.names, weights.tensors, strict=True))
        self._offsets = dict(zip(weights.layout.names, weights.layout.views[:, 2].tolist(), strict=True))
        self._forms = forms_of(reading.outline)
        self._common = _digest(LAYOUT_VERSION, sorted(rules.facts.items()))
        self._by_name = {name: entry for entry in reading.loaded for name in entry.names}
        self._by_layer: defaultdict[str, list[Loaded]] = defaultdict(list)
        for entry in reading.loaded:
            self._by_layer[division.owner_of(entry.names)].append(entry)
        self._sort_values()
        self._unchanged = self._left_as_loaded()
        firsts = [part for part in division.parts if part.slot == 0]
        # For each tensor that moves with the experts: by slot, what was written to it.
        self._rows = {
            entry.names[0]: by_row(entry, len(division.experts[part.layer].held))
            for part in firsts
            for span in part.spans
            for entry in (self._by_name[name] for name in division.names[span] if name in self._by_name)
        }
        self._sources = [self._sources_of(names) for names in division.names]
        self._shared_by_experts = {part.layer: self._common_to_experts(part) for part in firsts}

    def _sort_values(self) -> None:
        """Floats travel with a layer. Other values must match, since they may stand for a rank's place."""
        division, per_rank = self._division, re.compile(self._rules.per_rank)
        with_tensors = set(map(division.module_of, self._tensors))
        self._facts: defaultdict[str, list[tuple[str, object]]] = defaultdict(list)
        self._scalars: defaultdict[str, dict[Place, Scalar]] = defaultdict(dict)
        for path, fact in {**self._rules.back_ends, **self._weights.layout.facts}.items():
            is_about_module = path == "" or division.module_of(path) != ""
            if is_about_module and division.module_of(path) in with_tensors and not per_rank.search(path):
                self._facts[division.layer_of(path)] += [] if fact.startswith("the module at") else [(path, fact)]
        layers = {part.layer for part in division.parts}
        others = []
        for place, value in self._weights.scalars.items():
            layer = division.layer_of(path := join(*place))
            if per_rank.search(path):
                continue
            if layer not in layers:
                others.append((path, repr(value)))
            elif type(value) is float and layer not in division.experts:
                self._scalars[layer][place] = value
            else:
                self._facts[layer].append((path, repr(value)))
        self._other_scalars = _digest(sorted(others))

    def _left_as_loaded(self) -> set[str]:
        """The tensors whose bytes post-processing has not changed, even if it has moved or transposed them."""
        spans, candidates = self._weights.spans, {}
        for span, names in enumerate(self._division.names):
            for name in names:
                storage, entry = self._tensors[name].untyped_storage(), self._by_name.get(name)
                is_whole = (storage.data_ptr(), storage.nbytes()) == (spans.address[span], spans.size[span])
                if is_whole and entry and entry.digest and entry.names[0] == name:
                    candidates[name] = self._tensors[name]
        return {name for name, digest in storage_digests(candidates).items() if digest == self._by_name[name].digest}

    def run(self) -> Description:
        division, reading = self._division, self._reading
        parts = [self._rest(part) if part.slot is None else self._expert(part, part.slot) for part in division.parts]
        if reading.history.is_broken or not reading.outline:
            parts = [part._replace(signature=b"", slices=b"", obstacle="its load was not followed") for part in parts]
        count = max((layer.total for layer in division.experts.values()), default=0)
        of_experts = (entry.sources for layer in division.experts for entry in self._by_layer[layer])
        has_numbers_of_experts = any(sources & reading.history.exits for sources in of_experts)
        constants = [
            span
            for span, names in enumerate(division.names)
            if not self._sources[span]
            and not any(name in self._by_name for name in names)
            and (has_numbers_of_experts or not self._is_a_float_of_its_layer(names))
        ]
        return Description(
            parts=parts,
            scalars=dict(self._scalars),
            other_scalars=self._other_scalars,
            constants=constants,
            outline=reading.outline,
            reads=reading.history.reads,
            unplaced=reading.exits | frozenset(reading.history.reads).difference(*(part.needs for part in parts)),
            exchanged=frozenset(reading.history.exchanged),
            has_numbers_of_experts=has_numbers_of_experts,
            expert_count=count,
            can_move=self._rules.can_move,
        )

    def _is_a_float_of_its_layer(self, names: list[str]) -> bool:
        """One that has come through Python, as vLLM's copies of the KV scales do. It travels as other floats do."""
        tensor, exits = self._tensors[names[0]], self._reading.history.exits
        entries = self._by_layer[self._division.owner_of(names)]
        return tensor.numel() == 1 and tensor.is_floating_point() and any(entry.sources & exits for entry in entries)

    def _sources_of(self, names: list[str]) -> frozenset[str]:
        memory = self._reading.history.of(self._tensors[names[0]])
        return frozenset(memory.names if memory else ())

    def _rest(self, part: Part) -> Described:
        division, names = self._division, [self._division.names[span] for span in part.spans]
        # Memory that two layers share, such as a tied head, may have been loaded under either name.
        layers = {division.layer_of(name) for group in names for name in group} - division.experts.keys() | {part.layer}
        entries = [entry for layer in sorted(layers) for entry in self._by_layer[layer]]
        fed = frozenset[str]().union(*(entry.sources for entry in entries))
        sources = frozenset[str]().union(*(self._sources[span] for span in part.spans))
        if part.layer in self._shared_by_experts and not sources and self._is_made_without_experts(part, fed):
            return Described(part.layer, None, b"", frozenset(), is_own=True)
        if unexplained := [entry.names[0] for entry in entries if not entry.value]:
            return Described(part.layer, None, b"", fed, obstacle=f"we did not see how {unexplained[0]} is loaded")
        own_names = [[name for name in group if division.layer_of(name) in layers] for group in names]
        forms = [[(name, self._form(name)) for name in group] for group in own_names]
        recipe = sorted((entry.names[0], entry.value) for entry in entries)
        # An engine that moves experts may reduce their common values over all ranks.
        moves = self._rules.can_move and part.layer in division.experts
        # Post-processing may cut or scale by tp what every rank has loaded alike, and no recipe shows that.
        split = self._rules.tp_split if fed and part.layer not in division.experts else None
        signature = _digest(self._common, sorted(self._facts[part.layer]), forms, recipe, moves, split)
        # What post-processing takes from other layers may differ at a source, whatever this layer was made from.
        return Described(part.layer, None, signature if sources <= fed else b"", fed | sources, self._slices(part))

    def _is_made_without_experts(self, part: Part, fed: frozenset[str]) -> bool:
        """For the rest of a layer of experts. Their values could also have come through Python or an unseen kernel."""
        history, tensors = self._reading.history, [self._tensors[self._division.names[span][0]] for span in part.spans]
        return not (self._written_in_common(part.layer) or fed & history.exits or any(map(history.is_blank, tensors)))

    def _written_in_common(self, layer: str) -> list[Loaded]:
        """What a layer of experts has loaded besides the rows that move with an expert."""
        return [e for e in self._by_layer[layer] if e.names[0] not in self._rows and (e.sources or not e.value)]

    def _expert(self, part: Part, slot: int) -> Described:
        expert = self._division.experts[part.layer].held[slot]
        common, needs, is_independent = self._shared_by_experts[part.layer]
        recipe = []
        for entry in self._by_layer[part.layer]:
            writes = rows[slot] if (rows := self._rows.get(entry.names[0])) else None
            if not entry.value or (entry.writes and writes == []):
                obstacle = f"we did not see how expert {expert} of {entry.names[0]} is loaded"
                return Described(part.layer, expert, b"", needs, obstacle=obstacle)
            if writes is not None:
                recipe.append((entry.names[0], sorted(f"{write.into}{write.value}" for write in writes) or entry.value))
                needs = needs.union(*(write.names for write in writes))
        if not needs or not recipe:
            return Described(part.layer, expert, b"", needs, obstacle=f"we did not see how {part.layer} is loaded")
        signature = _digest(common, sorted(recipe, key=str)) if is_independent else b""
        return Described(part.layer, expert, signature, needs, self._slices(part))

    def _common_to_experts(self, part: Part) -> tuple[bytes, frozenset[str], bool]:
        """For the experts of one layer: what their signatures share, what each needs besides its own rows, and whether
        each is what it would be beside any others."""
        slots, entries = len(self._division.experts[part.layer].held), self._by_layer[part.layer]
        names = [[name for name in self._division.names[span] if name in self._by_name] for span in part.spans]
        forms = [[(name, self._form(name, slots)) for name in group] for group in names]
        written = self._written_in_common(part.layer)
        recipe = sorted((entry.names[0], entry.value) for entry in written)
        sizes = [int(self._weights.spans.size[span]) // slots for span in part.spans]
        facts = sorted(self._facts[part.layer])
        common = _digest(self._common, part.layer, facts, forms, sizes, recipe, bool(written) and self._rules.can_move)
        fed = frozenset[str]().union(*(entry.sources for entry in entries))
        sources = fed.union(*(self._sources[span] for span in part.spans))
        if sources != fed or self._mixes_experts(part.layer):
            return common, sources, False
        return common, frozenset[str]().union(*(entry.sources for entry in written)), True

    def _mixes_experts(self, layer: str) -> bool:
        """Whether a value is reduced over this rank's experts, as one scale for all of them is."""
        held, experts_of = self._division.experts[layer].held, defaultdict(set)
        for entry in self._by_layer[layer]:
            for expert, writes in zip(held, self._rows.get(entry.names[0], ()), strict=False):
                for name in (name for write in writes for name in write.names):
                    experts_of[name].add(expert)
        pooled = (set().union(*(experts_of.get(name, ()) for name in names)) for names in self._reading.history.pooled)
        # With only one expert here, we cannot tell a reduction within it from one that a source has made over several.
        return any(len(experts) >= min(2, len(set(held))) for experts in pooled)

    def _form(self, name: str, slots: int | None = None) -> object:
        tensor = self._tensors[name]
        first = 1 if tensor.ndim and len(tensor) == slots else 0
        return tensor.dtype, tensor.shape[first:], tensor.stride()[first:], self._offsets[name], tensor.device.type

    def _slices(self, part: Part) -> bytes:
        found: list[HeldSlice | None] = []
        start = 0
        for span in part.spans:
            for name in self._unchanged.intersection(self._division.names[span]):
                entry = self._by_name[name]
                writes = entry.writes if part.slot is None else self._rows[name][part.slot]
                for into, (source, view) in slices.lasting_copies(writes):
                    found.append(slices.held_slice(source, self._forms[source], view, into, start))
            start += self._division.run(int(self._weights.spans.size[span]), part.layer, part.slot)[1]
        return slices.pack(sorted(filter(None, found), key=lambda held: (held.name, held.offset)))
