"""What a rank learns when it runs its models' own `load_weights` on stand-ins."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from modelexpress.errors import RefitError
from modelexpress.model.build.operations import written
from modelexpress.refit.receiver.deferred import origins
from modelexpress.refit.receiver.receiver import Receiver, Tensors
from modelexpress.refit.run.run import Version

log = logging.getLogger(__name__)

_DRAFT = "draft."
_NAMED = 3
LOADER_ERRORS = (KeyError, ValueError, AssertionError)  # How loaders refuse a name or a shape.
# Persistent buffers that the engines' models compute or give a default. Any other may hold a checkpoint's values.
CONSTANT_BUFFER = re.compile(
    r"position_ids|pos_enc|summary_idxs|fb|window|beta|eps|zero_bias|[kv]_scale|num_batches_tracked"
    r"|layer_multipliers|ngram_heads_(vocab_sizes|offsets)"
)
_IN_A_WRAPPER = re.compile(r"(.+\.)(model\.embed_tokens|lm_head)\.weight")


@dataclass(frozen=True)
class Plan:
    kept: list[str]  # Parameters and buffers that keep the values they had.
    tied: list[list[str]]  # Tensors of the version that end in one parameter.
    writes_directly: bool = False  # Whether the model writes to a parameter without its `weight_loader`.
    idle_buffers: Sequence[str] = ()  # Persistent ones that get nothing, which vLLM's reload would wipe.
    padded_shapes: Collection[torch.Size] = ()  # Of the tensors that get values for only some of their elements.
    # For each layer that is given some of its values twice, the number of its loaders' calls that write.
    overfilled: Mapping[nn.Module, int] = field(default_factory=dict)
    splits_experts: bool = False  # Whether the model must be given stacked experts one by one.
    drafts: dict[int, "Plan"] = field(default_factory=dict)  # Of the drafts that the version fills, by their number.
    # What the last install learned of each call of a loader, by the number of the call.
    loader_calls: dict[int, tuple[object, Any]] = field(default_factory=dict)

    def check(self, receiver: Receiver) -> None:
        for first, *others in (group for plan in (self, *self.drafts.values()) for group in plan.tied):
            if different := [name for name in others if not receiver.are_equal(first, name)]:
                raise RefitError(
                    f"{first} and {different[0]} differ, but the engine tied them when it started. "
                    "Set tie_word_embeddings to false in the model's config."
                )


Planner = Callable[[Tensors], Plan]


def for_main_model(tensors: Tensors) -> Tensors:
    return [(name, tensor) for name, tensor in tensors if not name.startswith(_DRAFT)]


def for_draft(tensors: Tensors) -> Tensors:
    """A draft with no tensors of its own may be a part of the main checkpoint, as one for MTP is."""
    return [(name.removeprefix(_DRAFT), tensor) for name, tensor in tensors if name.startswith(_DRAFT)] or tensors


def plan_models(
    receiver: Receiver, version: Version, main: Planner, drafts: Sequence[Planner] = (), *, are_built_in: bool = False
) -> Plan:
    """`are_built_in` says that the drafts come from the main model's checkpoint."""
    with receiver.planning(version) as tensors:
        try:
            plan, planned = _tried(main, for_main_model(tensors), version), {}
        except RefitError as error:
            raise RefitError(f"{error}{_hint_at_a_wrapper(list(dict(for_main_model(tensors))))}") from None
        is_published = any(name.startswith(_DRAFT) for name, _ in tensors)
        for number, draft in enumerate(drafts if is_published or are_built_in else ()):
            try:
                planned[number] = _tried(draft, for_draft(tensors), version)
            except RefitError as error:
                if is_published:
                    raise RefitError(f"for the draft, {error}") from None
                log.warning("the draft keeps its weights, so fewer of its tokens may be accepted: %s", error)
    return replace(plan, drafts=planned)


def _tried(planner: Planner, tensors: Tensors, version: Version) -> Plan:
    try:
        return planner(tensors)
    except LOADER_ERRORS as error:
        raise RefitError(
            f"the engine cannot load {version.publication} ({type(error).__name__}: {str(error)[:300]}). "
            "Publish its tensors under the checkpoint's names, and in the checkpoint's shapes."
        ) from None


def _hint_at_a_wrapper(names: list[str]) -> str:
    for found in filter(None, map(_IN_A_WRAPPER.fullmatch, names)):
        if all(name.startswith(found[1]) for name in names):
            return f" Every name begins with {found[1]!r}. If that is a wrapper's, publish the model inside it."
    return ""


def require_filled(version: Version, unfilled: Sequence[str], optional: str, lost: Collection[str] = ()) -> None:
    """`optional` is a pattern for those that may stay as they are, which the `lost` ones cannot."""
    if lacking := [name for name in unfilled if name in lost or not (optional and re.search(optional, name))]:
        more = f" and {len(lacking) - _NAMED} more" if len(lacking) > _NAMED else ""
        raise RefitError(
            f"{version.publication} does not fill {', '.join(lacking[:_NAMED])}{more}. "
            "Publish every tensor of the checkpoint, frozen ones and buffers too."
        )


def borrowed_by(draft: nn.Module, main: nn.Module) -> set[str]:
    """The parameters that a draft does not need from a version: the main model's, and its table of tokens."""
    theirs = set(map(id, main.parameters()))
    named = draft.named_parameters(remove_duplicate=False)
    return {name for name, parameter in named if id(parameter) in theirs or name.endswith("draft_id_to_target_id")}


def layer_of(model: nn.Module, parameter: str) -> nn.Module:
    return model.get_submodule(parameter.rpartition(".")[0])


def persistent_buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Each with its full name, its layer and its name in that layer."""
    for name, buffer in model.named_buffers():
        layer, own_name = layer_of(model, name), name.rpartition(".")[2]
        if own_name not in layer._non_persistent_buffers_set:
            yield name, layer, own_name, buffer


class MetaWrites(TorchDispatchMode):
    """Notes what this thread writes to meta tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._views: defaultdict[int, set[tuple[int, torch.Size, tuple[int, ...]]]] = defaultdict(set)
        self._origins: defaultdict[int, set[str]] = defaultdict(set)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for view in written(func, args, kwargs or {}):
            if view.is_meta:
                self.note(view, origins(args))
        return func(*args, **kwargs or {})

    def note(self, view: torch.Tensor, sources: list[str]) -> None:
        self._views[view.untyped_storage()._cdata].add((int(view.storage_offset()), view.shape, view.stride()))
        self._origins[view.untyped_storage()._cdata].update(sources)

    def origins(self, tensor: torch.Tensor) -> frozenset[str]:
        return frozenset(self._origins[tensor.untyped_storage()._cdata])

    def by_row(self, tensor: torch.Tensor) -> Counter[int]:
        """The number of elements written, by the row in which each write starts."""
        counts: Counter[int] = Counter()
        for offset, shape, _ in self._views[tensor.untyped_storage()._cdata]:
            counts[offset // max(tensor.stride(0), 1) if tensor.ndim else 0] += shape.numel()
        return counts

    def fills_all_experts_alike(self, tensor: torch.Tensor) -> bool:
        """As a loader does whose experts are padded."""
        counts = self.by_row(tensor)
        return len(counts) in (1, len(tensor)) and len(set(counts.values())) == 1
