"""A small engine with tensor and expert parallelism. It loads as real ones do, and so drives the same code."""

import contextlib
import dataclasses
from collections.abc import Callable

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import modelexpress as mx
from modelexpress.engines.load.family import PartsRecord
from modelexpress.load.family.files import Files
from modelexpress.load.steps import fill
from modelexpress.model.build.record import OutlineBuild, PlaceholderBuild, StorageBuild
from modelexpress.model.contents import Scope
from modelexpress.parts.division import ExpertLayer

WIDTH, LAYERS, SCOPE = 16, 2, Scope(names="place|load_weights")


@dataclasses.dataclass(frozen=True)
class Place:
    """One rank's place in its layout."""

    experts: tuple[int, ...]
    total: int
    tp: int = 1
    tp_rank: int = 0
    ep: int = 1
    rank: int = 0
    can_move: bool = False
    width: int = WIDTH


def checkpoint(total, width=WIDTH, seed=0):
    random = torch.Generator().manual_seed(seed)
    shapes = {"head": (2 * width, width)}
    for layer in range(LAYERS):
        shapes |= {f"layers.{layer}.{name}": (width, width) for name in ("column", "row")}
        shapes |= {f"layers.{layer}.norm": (width,)}
        for expert in range(total):
            shapes |= {f"layers.{layer}.experts.{expert}.{name}.weight": (width, width) for name in ("gate", "up")}
    return {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}


def parameter(*shape):
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


class Block(nn.Module):
    def __init__(self, place):
        super().__init__()
        width = place.width
        self.column, self.row = parameter(width // place.tp, width), parameter(width, width // place.tp)
        self.norm, self.experts = parameter(width), nn.Module()
        self.experts.fused = parameter(len(place.experts), 2 * width, width)


class Model(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.place, self.layers = place, nn.ModuleList(Block(place) for _ in range(LAYERS))
        self.out = nn.Module()
        self.out.head = parameter(2 * place.width // place.tp, place.width)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.load(name, tensor)

    def load(self, name, tensor):
        place, steps = self.place, name.split(".")
        if "experts" in steps:
            fused = self.layers[int(steps[1])].experts.fused
            for slot in [slot for slot, expert in enumerate(place.experts) if expert == int(steps[3])]:
                fused[slot].chunk(2)[steps[4] == "up"].copy_(tensor)
        else:
            into = self.out.head if name == "head" else self.get_parameter(name)
            axis = {"head": 0, "column": 0, "row": 1}.get(steps[-1])
            into.copy_(tensor if axis is None else tensor.chunk(place.tp, axis)[place.tp_rank])

    def post_process(self):
        """Packs the experts, as kernels do, and derives a tensor from another."""
        for block in self.layers:
            block.experts.fused.data = block.experts.fused.transpose(1, 2).contiguous()
            block.absorbed = block.column.t() * block.norm[:, None]

    def expert_layers(self):
        place = self.place
        return [
            ExpertLayer(f"layers.{number}.experts", place.experts, place.total, [block.experts.fused.data])
            for number, block in enumerate(self.layers)
        ]

    def state(self):
        found = {f"{path}.{n}": v for path, m in self.named_modules() for n, v in {**vars(m), **m._parameters}.items()}
        found |= dict(self.named_buffers())
        return {
            n: v.tolist() if torch.is_tensor(v) else v for n, v in found.items() if isinstance(v, torch.Tensor | float)
        }


def reference(tensors, place, kind=Model):
    model = kind(place)
    model.load_weights((name, tensor.clone()) for name, tensor in tensors.items())
    model.post_process()
    return model.state()


def identity_of(place):
    return mx.SourceIdentity(
        model_name="toy",
        revision="1",
        backend_framework=1,
        tensor_parallel_size=place.tp,
        expert_parallel_size=place.ep,
        extra_parameters={"enable_eplb": "true"} if place.can_move else {},
    )


def save(tensors, folder):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return folder


@dataclasses.dataclass
class Rank:
    """The target of a load. It votes alone, so the ranks of a replica are loaded one by one."""

    place: Place
    worker: object = None
    read: Callable | None = None  # Gives the whole checkpoint.
    folder: object = None
    kind: type = Model
    is_leader, start_limit, model, build = True, None, None, None

    def __post_init__(self):
        if self.folder:
            self.read = lambda: load_file(self.folder / "model.safetensors")
        self.family, self.can_read_storage, self.builds = self, self.read is not None, 0
        self._parts = PartsRecord(SCOPE, "(?!)", lambda model: model.expert_layers(), self.place.can_move)

    def load(self):
        load = fill(self)
        self.report, self.share = load.finish(), load.share
        return self

    def vote(self, ballot):
        return ballot

    def attempt(self, step):
        return step()

    def identify(self):
        return self.worker, identity_of(self.place), self.place.rank

    def claim_scope(self, *, was_refused):
        return str(self.place.rank)

    def _construct(self, build, *hints):
        self.model, self.builds = self.kind(self.place), self.builds + 1
        self.build = build(self.model, SCOPE, *hints)

    def prepare(self, hints):
        self._construct(PlaceholderBuild, hints)
        self.model.post_process()
        return self.discover_loaded()

    def prepare_parts(self, feed):
        self._construct(OutlineBuild)
        with self._parts.feeding(self.model, self.build, feed):
            self.model.post_process()
        weights = self.discover_loaded()
        self.build.require_filled_by(weights)
        return weights, self.describe_loaded(weights)

    def read_storage(self, reason="", *, to_share=True):
        if not self.read:
            raise mx.LoadError(reason)
        self._construct(StorageBuild)
        with self.build.reading(), self._parts.following(self.model):
            self.model.load_weights((name, tensor.clone()) for name, tensor in self.read().items())
        self.model.post_process()

    def discover_loaded(self):
        return self.build.discover({"the expert map": str(self.place.experts)}, self._parts.division(self.model))

    def describe_loaded(self, weights):
        return self._parts.describe(weights, self.build, {}, (self.place.tp, self.place.tp_rank))

    def open_files(self, forms):
        return Files(str(self.folder), "", None, forms)

    def require_same_checkpoint(self):
        pass

    def adopt(self):
        pass

    def discard(self):
        self.model = None
        self._parts.forget()

    def hints(self):
        return self.build.hints()

    def describe(self):
        return "", ""


def rearrange(ranks, layer, experts, moving=lambda rank, layer, experts: contextlib.nullcontext()):
    """Gives each rank's slots in one layer these experts, from whichever slots of the replica hold them now."""
    rows = {}
    for rank in ranks:
        held = vars(rank).setdefault("held", {}).get(layer, rank.place.experts)
        rows |= dict(zip(held, rank.model.layers[layer].experts.fused.clone(), strict=True))
    for rank, new in zip(ranks, experts, strict=True):
        with moving(rank, f"layers.{layer}.experts", new):
            for row, expert in zip(rank.model.layers[layer].experts.fused, new, strict=True):
                row.copy_(rows[expert])
        rank.held[layer] = new
