"""The numbers and flags that loading leaves outside tensors, such as a scale kept as a float."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from modelexpress.errors import SourceError
from modelexpress.identity.source import exact
from modelexpress.model.contents import ModelContents, Slot, join
from modelexpress.pieces.manifest import Place, Scalar

_ABSENT = object()


@dataclass(frozen=True)
class Baseline:
    """A model's plain values before loading. What still has these values is configuration, and is not sent."""

    values: dict[Place, object]
    owners: frozenset[str]

    @classmethod
    def of(cls, contents: ModelContents) -> "Baseline":
        return cls({place: slot.value for place, slot in contents.values.items()}, frozenset(contents.owners))


class Scalars:
    """Sorts a model's plain values into those that a target copies and those that must already match."""

    def __init__(self, contents: ModelContents, baseline: Baseline | None, is_address: Callable[[int], bool]) -> None:
        self.copied: dict[Place, Scalar] = {}
        self.facts: dict[str, str] = {}
        self._contents = contents
        self._before = baseline.values if baseline else {}
        for place, slot in contents.values.items():
            value, before = slot.value, self._before.get(place, _ABSENT)
            if before is value or repr(before) == repr(value) or (type(value) is int and is_address(value)):
                continue
            # The integers and flags of an object that post-processing made are a kernel's set-up. Copying
            # them could leave it at odds with buffers that it has already sized.
            made_later = baseline is not None and place[0] not in baseline.owners
            countable = value is None or (type(value) in (bool, int) and abs(value) < 2**63)
            if slot.kind != "fixed" and (type(value) is float or (countable and not made_later)):
                self.copied[place] = value
            else:
                text = repr(value)
                self.facts[join(*place)] = text if len(text) < 200 else exact(text)
        for place in self._before.keys() - contents.values.keys():
            self.facts[join(*place)] = "replaced by loading"

    def plan(self, wanted: Mapping[Place, Scalar]) -> list[Callable[[], None]]:
        """The writes that make our scalars equal a source's. Raises if there is no place for one."""
        # Placeholder values may have moved a scalar that the real weights leave alone.
        undo = {place: self._before.get(place, _ABSENT) for place in self.copied.keys() - wanted.keys()}
        return [_writer(place, self._slot(place), value) for place, value in {**undo, **wanted}.items()]

    def _slot(self, place: Place) -> Slot | None:
        if place in self._contents.values:
            return self._contents.values[place]
        owner, name = self._contents.owners.get(place[0]), place[1][1:]
        if not place[1].startswith(".") or not hasattr(owner, "__dict__") or name in vars(owner):
            return None
        # Loading may shadow a class's default, as in vLLM's `has_own_lm_head`, or fill a cached property.
        has_default = isinstance(getattr(type(owner), name, _ABSENT), Scalar | functools.cached_property)
        return Slot(owner, "attribute", name, _ABSENT) if has_default or not hasattr(owner, name) else None


def _writer(place: Place, slot: Slot | None, value: object) -> Callable[[], None]:
    if slot is not None and slot.kind == "attribute":
        if value is _ABSENT:
            return functools.partial(object.__delattr__, slot.container, slot.key)
        # Not setattr, which a frozen dataclass refuses.
        return functools.partial(object.__setattr__, slot.container, slot.key, value)
    if slot is not None and value is not _ABSENT:
        if slot.kind == "item":
            return functools.partial(operator.setitem, slot.container, slot.key, value)
        if slot.kind == "cell":
            return functools.partial(setattr, slot.container, "cell_contents", value)
    raise SourceError(f"its layout differs: only one side has a value at {join(*place)}")
