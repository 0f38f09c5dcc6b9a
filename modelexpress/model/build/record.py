"""What an engine's adapter notes between a model's construction and its discovery, on a source and on a target."""

import contextlib
import gc
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import nn

from modelexpress.errors import LoadError, ModelExpressError, WeightsError
from modelexpress.model.build.outline import (
    Outline,
    deferred_layers,
    has_hollow_parameters,
    made_up,
    pack,
    recording,
    structure,
    unpack,
)
from modelexpress.model.build.surroundings import Surroundings
from modelexpress.model.build.trace import Survivor, Trace
from modelexpress.model.build.untouched import Untouched, digests
from modelexpress.model.contents import ModelContents, Scope, join
from modelexpress.model.discover import collector_paused, from_contents
from modelexpress.model.scalars import Baseline
from modelexpress.model.weights import Divide, Weights


class Build:
    """Made when the model has been constructed, and before anything is loaded into it."""

    def __init__(self, model: nn.Module, scope: Scope) -> None:
        self._model, self._scope = model, scope
        self._left_out = frozenset[str]()
        self._outline: Outline = []
        self._examine(ModelContents(model, scope))

    def _examine(self, contents: ModelContents) -> None:
        self.baseline, self._surroundings = Baseline.of(contents), Surroundings(contents)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Wraps the reading of the checkpoint."""
        return contextlib.nullcontext()

    def discover(self, facts: Mapping[str, str], divide: Divide | None = None, *, whole: bool = False) -> Weights:
        """With `whole`, nothing is left out because this load did not touch it."""
        facts = {**facts, **self.outside_facts()}
        with collector_paused():
            self._examine_loaded(contents := ModelContents(self._model, self._scope))
            return from_contents(contents, self.baseline, facts, () if whole else self._left_out, divide)

    def outside_facts(self) -> dict[str, str]:
        """What loading has left in the classes and globals of the model's code."""
        return self._surroundings.facts()

    def _examine_loaded(self, contents: ModelContents) -> None:
        """Shares discovery's walk, which is slow for a large model."""

    def hints(self, *, whole: bool = False) -> dict[str, str]:
        """What a target needs in order to build and discover the same."""
        values = {"left_out": [] if whole else sorted(self._left_out), "outline": self._outline}
        return {name: pack(value) for name, value in values.items() if value}


class StorageBuild(Build):
    """Learns which tensors loading does not touch, and whether it changes the model's structure."""

    def _examine(self, contents: ModelContents) -> None:
        super()._examine(contents)
        # With no structure to compare, everything counts as changed, and so a target gets the outline.
        known = {} if has_hollow_parameters(contents) else structure(contents)
        self._structure, self._deferred = known, deferred_layers(contents)
        self._untouched: Untouched | None = Untouched(contents)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        outline: Outline = []

        @contextlib.contextmanager
        def keep_outline_if_needed() -> Iterator[None]:
            yield
            # A model that cannot be examined still loads, and discovery then says why it is not shared.
            with contextlib.suppress(ModelExpressError):
                changes = structure(ModelContents(self._model, self._scope)).items() ^ self._structure.items()
                if any(not name.startswith(self._deferred) for name, _ in changes):
                    self._outline = outline

        return recording(self._model, outline, keep_outline_if_needed)

    def _examine_loaded(self, contents: ModelContents) -> None:
        if self._untouched:
            self._left_out, self._untouched = self._untouched.names(contents), None


class PlaceholderBuild(Build):
    """Builds as the source with these hints did, and refuses if a pull would leave a placeholder's value behind."""

    def __init__(self, model: nn.Module, scope: Scope, hints: Mapping[str, str]) -> None:
        self.trace = Trace()  # To be entered for loading and post-processing.
        self._survivors: list[Survivor] = []
        self._hints = hints
        self._as_loaded: dict[str, int] | None = None
        self._dropped_numbers: list[str] = []
        super().__init__(model, scope)

    def _examine(self, contents: ModelContents) -> None:
        super()._examine(contents)
        self._left_out = frozenset(unpack(self._hints.get("left_out")))
        self._outline = unpack(self._hints.get("outline"))
        self._as_constructed = digests(contents.tensors, self._left_out)
        self.trace.mark(contents.tensors[name] for name in contents.checkpointed)

    def _examine_loaded(self, contents: ModelContents) -> None:
        if self._as_loaded is None:
            self._as_loaded = digests(contents.tensors, self._left_out)
            suspects = self.trace.attributes_set_from_numbers()
            self._dropped_numbers = [
                join(owner, f".{name}")
                for owner, name in contents.dropped_by_name
                if name in suspects and _has_data(getattr(contents.owners[owner], name, None))
            ]
        super()._examine_loaded(contents)

    def load_outline(self, device: torch.device) -> bool:
        """Returns False if the source sent none, in which case the engine's own placeholders will do."""

        def marked(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
            self.trace.mark([tensor])
            return name, tensor

        for entries in self._outline:
            self._model.load_weights(marked(*entry) for entry in made_up(entries, device))  # type: ignore[operator]
        return bool(self._outline)

    def require_filled_by(self, weights: Weights) -> None:
        """`weights` are what `discover` has returned."""
        self._survivors = self.trace.survivors(weights)
        if self._survivors:
            raise WeightsError(f"{self._survivors[0].description} would keep a value made from placeholders")
        # A placeholder may also reach a tensor as a Python number, or by the branch that it makes the code take.
        changed = (self._as_loaded or {}).items() ^ self._as_constructed.items()
        if names := [*(name for name, _ in changed), *self._dropped_numbers]:
            raise WeightsError(f"{min(names)} would keep a value made from placeholders")

    def undo(self) -> "Leftovers":
        self._surroundings.undo({memory for survivor in self._survivors if (memory := survivor.memory()) is not None})
        return Leftovers(self._survivors)


class OutlineBuild(PlaceholderBuild, StorageBuild):
    """For a rank that has no source of its own layout to take hints from. It reads placeholders in the place of a
    checkpoint, and learns for itself what a storage load would."""

    def __init__(self, model: nn.Module, scope: Scope) -> None:
        super().__init__(model, scope, {})


class Leftovers(list[Survivor]):
    """Values made from placeholders that something outside a discarded model may have kept."""

    def require_gone(self) -> None:
        """After the storage load, which may have taken one of them from a cache."""
        if self:
            gc.collect()
        for survivor in self:
            if survivor.memory() is not None:
                raise LoadError(
                    f"{survivor.description} holds a value made from placeholders, and outlived its model, so the "
                    "storage load may have used it. Start this model without modelexpress."
                )


def _has_data(value: object) -> bool:
    """Real scratch space, such as a kernel's locks, starts as zeros."""
    return bool(value.any()) if isinstance(value, torch.Tensor | np.ndarray) else isinstance(value, int | list | tuple)
