"""A small model with the habits of TensorRT-LLM's: staged hooks, one-shot transforms, aliases and derived state."""

import os

import torch
import torch.distributed as dist
from torch import nn

WIDTH, EXPERTS, LAYERS = 32, 4, 2
TABLE_ROWS = 9000  # Enough that the table is too large to be backed up.


def write_checkpoint(folder, seed=1):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "norm.weight": (WIDTH,),
        "proj.weight": (2 * WIDTH, WIDTH),
        "proj.scale": (1,),
        "proj.table": (WIDTH, WIDTH),
        "experts.weight": (EXPERTS, WIDTH, WIDTH),
    }
    weights = {
        f"layers.{layer}.{name}": torch.randn(shape, generator=generator)
        for layer in range(LAYERS)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(weights, folder / "pytorch_model.bin")
    os.utime(folder / "pytorch_model.bin", (1e9, 1e9))
    return str(folder)


def unset(*shape):
    return nn.Parameter(torch.rand(shape), requires_grad=False)


class Staged(nn.Module):
    def __init__(self):
        super().__init__()
        self._weights_transformed = False

    def transform(self):
        pass

    def cache_derived_state(self):
        pass

    def post_load_weights(self):
        if not self._weights_transformed:
            self.transform()
            self._weights_transformed = True
        self.cache_derived_state()


class Norm(Staged):
    def __init__(self):
        super().__init__()
        self.weight = unset(WIDTH)
        self.register_buffer("positions", torch.zeros(4), persistent=False)

    def load(self, weights):
        self.weight.copy_(weights["weight"])

    def cache_derived_state(self):
        self.fused_weight = self.weight + 1

    def forward(self, x):
        self.positions += 1  # Scratch space, which changes while serving.
        return x / x.norm(dim=-1, keepdim=True) * self.fused_weight


class Projection(Staged):
    def __init__(self, mapping, quirk):
        super().__init__()
        self.mapping, self.quirk = mapping, quirk
        self.weight, self.scale = unset(2 * WIDTH // mapping.tp_size, WIDTH), unset(1)
        self.v_proj = unset(WIDTH // mapping.tp_size, WIDTH)
        # The checkpoint has neither these scales nor the table's padding, and the transform changes both.
        self.kv_scales = nn.Parameter(torch.ones(3), requires_grad=False)
        self.table = nn.Parameter(torch.zeros(TABLE_ROWS, WIDTH), requires_grad=False)

    def load(self, weights):
        self.weight.copy_(weights["weight"].chunk(self.mapping.tp_size)[self.mapping.tp_rank])
        self.scale.copy_(weights["scale"])
        self.table[:WIDTH] = weights["table"]
        self.setup_post_transform_receiver_aliases()

    def setup_post_transform_receiver_aliases(self):
        self.v_proj = nn.Parameter(self.weight[len(self.weight) // 2 :], requires_grad=False)

    def pre_reload_weights(self):
        self.kv_scales = nn.Parameter(torch.ones(3), requires_grad=False)
        self.table = nn.Parameter(torch.zeros(TABLE_ROWS, WIDTH), requires_grad=False)

    def transform(self):
        self.weight.copy_(self.weight.flip(1))
        self.kv_scales *= 2
        self.table += 0.5
        if self.quirk == "reshapes":
            self.scale = nn.Parameter(self.scale.repeat(2), requires_grad=False)

    def cache_derived_state(self):
        self.scale_float = self.scale[0].item()
        if self.quirk == "moves":
            self.scale.data = self.scale.data.clone()
        if self.quirk == "rewrites":
            self.kv_scales += 1

    def forward(self, x):
        mixed = (x @ self.weight.t()).mean(-1, keepdim=True) * self.v_proj.mean(0)
        return mixed * self.scale_float * self.kv_scales.sum() + self.table.mean(0)


class Experts(Staged):
    def __init__(self, mapping):
        super().__init__()
        count = EXPERTS // mapping.moe_ep_size
        self.initial_local_expert_ids = list(range(mapping.moe_ep_rank * count, (mapping.moe_ep_rank + 1) * count))
        self.weight = unset(count, WIDTH, WIDTH)

    def load(self, weights):
        self.weight.copy_(weights["weight"][self.initial_local_expert_ids])

    def forward(self, x):
        return sum(x @ weight * (1 + n) for n, weight in zip(self.initial_local_expert_ids, self.weight, strict=True))


class Layer(nn.Module):
    def __init__(self, mapping, quirk):
        super().__init__()
        self.norm, self.proj, self.experts = Norm(), Projection(mapping, quirk), Experts(mapping)
        self.next_layer_layernorm = None


class Model(nn.Module):
    """A pipeline stage that is given no layer holds no tensor, or with the quirk "placeholder" an empty one."""

    def __init__(self, mapping, quirk=""):
        super().__init__()
        self.mapping = mapping
        self.layers = nn.ModuleDict({str(n): Layer(mapping, quirk) for n in mapping.pp_layers(LAYERS)})
        if quirk == "placeholder":
            self.bias = unset(0, WIDTH)

    def load_weights(self, weights, weight_mapper, allow_partial_loading=False):
        """Goes by the module tree, so an alias that is already in it asks for a name that no checkpoint has."""
        for path, module in self.named_modules():
            if isinstance(module, Staged):
                module.load(weight_mapper(path, weights))

    def setup_aliases(self):
        layers = list(self.layers.values())
        for layer, following in zip(layers, layers[1:], strict=False):  # noqa: RUF007
            layer.next_layer_layernorm = following.norm

    def post_load_weights(self):
        self.setup_aliases()

    def forward(self):
        x = torch.arange(3.0 * WIDTH).reshape(3, WIDTH).cos()
        for stage in range(self.mapping.pp_size):
            for layer in self.layers.values() if stage == self.mapping.pp_rank else ():
                x = layer.norm(x)
                x = layer.proj(x) + layer.experts(x)
                if self.mapping.tp_size > 1:
                    dist.all_reduce(x)
                if layer.next_layer_layernorm:
                    x = x + layer.next_layer_layernorm(x)
            if self.mapping.pp_size > 1:
                dist.broadcast(x, stage)
        return x.tolist()
