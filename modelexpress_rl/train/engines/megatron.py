"""A Megatron rank's tensor, as its caller describes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from modelexpress.errors import RefitError
from modelexpress.refit import fused
from modelexpress.refit.slices import Slice


@dataclass(frozen=True)
class MegatronTensorSpec:
    name: str
    tensor: Any
    role: str
    hf_names: tuple[str, ...]
    global_shape: tuple[int, ...]
    placement_kind: str
    shard_axis: int | None
    local_shard_range: tuple[int, int] | None
    extras: dict[str, str] = field(default_factory=dict)

    def slices(self) -> Iterator[tuple[str, Slice]]:
        offset = [0] * len(self.global_shape)
        if self.placement_kind == "SHARD":
            if self.shard_axis is None or self.local_shard_range is None:
                raise RefitError(f"{self.name} is a shard, and needs shard_axis and local_shard_range")
            offset[self.shard_axis] = self.local_shard_range[0]
        part = Slice(self.tensor, offset, self.global_shape)
        if len(self.hf_names) == 1:
            return iter([(self.hf_names[0], part)])
        if len(self.hf_names) == 2:
            return self._gate_and_up(part)
        return fused.split(part, fused.interleaved_qkv(self.hf_names, *self._heads()))

    def _gate_and_up(self, part: Slice) -> Iterator[tuple[str, Slice]]:
        """Each rank has its rows of the gate, and then its rows of the up projection."""
        if self.extras.get("gated_mlp_order") != "gate_then_up":
            raise RefitError(f"{self.name} is fused, and needs extras['gated_mlp_order'] = 'gate_then_up'")
        offset, shape = (part.offset[0] // 2, *part.offset[1:]), (part.shape[0] // 2, *part.shape[1:])
        for name, half in zip(self.hf_names, self.tensor.chunk(2), strict=True):
            yield name, Slice(half, offset, shape)

    def _heads(self) -> tuple[int, int, int]:
        extras = self.extras
        try:
            if "num_heads" in extras:
                return int(extras["num_heads"]), int(extras["num_kv_heads"]), int(extras["head_dim"])
            ranks = self.global_shape[0] // len(self.tensor)
            local = int(extras["num_heads_local"]), int(extras["num_kv_heads_local"])
            return ranks * local[0], ranks * local[1], int(extras["head_dim"])
        except KeyError as error:
            raise RefitError(f"{self.name} is fused QKV, and needs extras[{error}]") from None


MegatronAliasInput = MegatronTensorSpec
