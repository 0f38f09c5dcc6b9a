"""An exact description of a built model, less its values. Two sides must agree on it before any byte moves."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from modelexpress import limits
from modelexpress.errors import SourceError
from modelexpress.pieces.fragments import Ints
from modelexpress.wire import peer_pb2

# Also covers how a layout is cut into pieces and how a piece is digested.
LAYOUT_VERSION = 2


@dataclass(frozen=True)
class Layout:
    facts: Mapping[str, str]  # Classes, kernels, expert maps, hardware: whatever gives the bytes their meaning.
    names: list[str]
    forms: list[str]
    views: Ints

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128(json.dumps([LAYOUT_VERSION, sorted(self.facts.items()), self.forms]).encode())
        digest.update("\0".join(self.names).encode())
        digest.update(self.views.astype("<i8").tobytes())
        return digest.hexdigest()

    def to_wire(self) -> peer_pb2.Layout:
        return peer_pb2.Layout(
            version=LAYOUT_VERSION,
            facts=self.facts,
            names="\0".join(self.names),
            forms=self.forms,
            views=self.views.astype("<i8").tobytes(),
        )

    @classmethod
    def from_wire(cls, message: peer_pb2.Layout) -> "Layout":
        if message.version != LAYOUT_VERSION:
            raise SourceError(f"its layout has format version {message.version}, and ours has {LAYOUT_VERSION}")
        count = message.names.count("\0") + 1 if message.views else 0
        largest = max(count, len(message.forms), len(message.facts))
        limits.check("its number of tensors or facts", largest, limits.TENSORS, SourceError)
        if len(message.views) != 24 * count:
            raise SourceError("its layout is malformed: the views do not fit the names")
        names = message.names.split("\0") if count else []
        views = np.frombuffer(message.views, "<i8").reshape(-1, 3)
        if np.any((views[:, 0] < 0) | (views[:, 0] >= len(message.forms))):
            raise SourceError("its layout is malformed: a view has no form")
        return cls(dict(message.facts), names, list(message.forms), views)

    def first_difference(self, source: "Layout") -> str:
        for ours, theirs in zip(self._aspects(), source._aspects(), strict=True):
            for key in sorted(ours.keys() | theirs.keys()):
                if ours.get(key) != theirs.get(key):
                    here, there = ours.get(key, "absent"), theirs.get(key, "absent")
                    key, there = key[: limits.STRING_LENGTH], there[: limits.STRING_LENGTH]
                    return f"{key or 'the model'} is {here} here and {there} there"
        return "its digest does not fit its description"

    def _aspects(self) -> list[Mapping[str, str]]:
        """From the most telling kind of difference to the least."""
        forms, aliases = {}, {}
        first_in_span: dict[int, str] = {}
        for name, (form, span, offset) in zip(self.names, self.views.tolist(), strict=True):
            forms[name] = self.forms[form]
            first = first_in_span.setdefault(span, name) if span >= 0 else name
            aliases[name] = f"at byte {offset} of " + ("its own memory" if first == name else f"{first}'s memory")
        return [forms, self.facts, aliases]
