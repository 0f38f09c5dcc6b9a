"""What adapters do alike to share with other layouts."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.errors import ModelExpressError
from modelexpress.model.build.record import Build, OutlineBuild
from modelexpress.model.contents import Scope, join
from modelexpress.model.weights import Weights
from modelexpress.parts.describe import Rules, describe
from modelexpress.parts.description import Description
from modelexpress.parts.division import Division, ExpertLayer
from modelexpress.parts.feed import Feed
from modelexpress.parts.history import Exits
from modelexpress.parts.reading import Reading


class PartsRecord:
    """Follows the loads of one adapter, so that it can describe the parts of the last model that it built."""

    def __init__(
        self, scope: Scope, per_rank: str, expert_layers: Callable[[nn.Module], Sequence[ExpertLayer]], can_move: bool
    ) -> None:
        self._scope, self._per_rank, self._expert_layers, self._can_move = scope, per_rank, expert_layers, can_move
        self.forget()

    def forget(self) -> None:
        self._reading: Reading | None = None
        self._division: Division | None = None

    def following(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Wraps the reading of the checkpoint."""
        with contextlib.suppress(ModelExpressError):
            self._reading = attempt(lambda: Reading(model, self._scope))
        return self._reading.watching() if self._reading else contextlib.nullcontext()

    @contextlib.contextmanager
    def feeding(self, model: nn.Module, build: OutlineBuild, feed: Feed) -> Iterator[None]:
        """Loads the model from the feed. The body post-processes it."""
        self._reading = reading = Reading(model, self._scope, has_values=feed.value_of is not None)
        held = {expert for layer in self._expert_layers(model) for expert in layer.held}
        with build.trace, Exits(reading.history):
            with build.reading():
                feed.load(model, reading, held)
            with reading.history.watching():
                yield

    def division(self, model: nn.Module) -> Division:
        """For discovery, which fills it in."""
        self._division = Division(model, self._expert_layers(model))
        return self._division

    def describe(
        self, weights: Weights, build: Build, facts: Mapping[str, str], tp_split: tuple[int, int]
    ) -> Description | None:
        """`facts` hold for the whole model. Returns None if the load was not followed."""
        reading, division = self._reading, self._division
        self.forget()
        if not reading or not reading.outline or not division:
            return None
        # A back end that is chosen as the model is built may decide how post-processing packs the weights.
        chosen = {join(*place): repr(value) for place, value in build.baseline.values.items() if "backend" in place[1]}
        rules = Rules({**facts, **build.outside_facts()}, chosen, self._per_rank, self._can_move, tp_split)
        return describe(weights, division, reading, rules)
