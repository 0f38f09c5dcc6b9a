"""What a rank knows about its own parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from modelexpress.model.build.outline import Outline
from modelexpress.parts.history import View
from modelexpress.parts.slices import Form
from modelexpress.pieces.manifest import Place, Scalar


class Described(NamedTuple):
    """One part."""

    layer: str
    expert: int | None
    signature: bytes  # Empty if no other rank's part can be trusted to be the same.
    needs: frozenset[str]  # The checkpoint's tensors that it is made from.
    slices: bytes = b""
    is_own: bool = False  # It owes nothing to the checkpoint, so every rank makes it for itself.
    obstacle: str = ""  # Why it cannot even be loaded apart from the other parts.

    def __str__(self) -> str:
        return (self.layer or "the model") if self.expert is None else f"expert {self.expert} of {self.layer}"


@dataclass(frozen=True)
class Description:
    parts: list[Described]
    scalars: Mapping[str, dict[Place, Scalar]]  # By layer: those that travel with its part.
    other_scalars: bytes  # A digest of those of layers that have no part.
    constants: list[int]  # Spans that were not seen to depend on the checkpoint. A pull must not change them.
    outline: Outline
    reads: Mapping[str, set[View]]
    unplaced: frozenset[str]  # The checkpoint's tensors whose values may have gone anywhere, as through Python.
    exchanged: frozenset[str]  # Those whose values go into a collective.
    has_numbers_of_experts: bool  # If so, any float may depend on which experts a rank holds.
    expert_count: int
    can_move: bool


def forms_of(outline: Outline) -> dict[str, Form]:
    return {name: Form(getattr(torch, dtype), tuple(shape)) for entries in outline for name, dtype, shape in entries}
