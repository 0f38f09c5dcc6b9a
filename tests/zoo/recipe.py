"""What a model needs, beyond its config class's defaults, to be built small and as its makers publish it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Recipe:
    like: str = ""  # The Transformers class that writes its checkpoint, if that has another name.
    changes: dict = field(default_factory=dict)  # To the config that the class is given.
    published: dict = field(default_factory=dict)  # To the saved config. `...` removes a field.
    renames: dict = field(default_factory=dict)  # Patterns in the names of tensors. An empty name is dropped.
    edit: Callable | None = None  # Is given the tensors and the saved config.
    draft: Callable | None = None  # Returns the tensors and the config of a draft model.
    options: dict = field(default_factory=dict)  # For vLLM.
    stand_in: Callable | None = None  # Supplies what only a GPU has. Its docstring goes into the table.
    state_only: bool = False  # Its stand-ins cannot generate, so no engine is tried.

    def __or__(self, other):
        """Joins two recipes. The second one wins."""
        mine, theirs = vars(self), vars(other)
        return replace(self, **{k: mine[k] | v if isinstance(v, dict) else v or mine[k] for k, v in theirs.items()})
