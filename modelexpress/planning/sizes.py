"""How many bytes of weights a rank holds."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

from modelexpress.errors import SettingsError
from modelexpress.planning.model import Model
from modelexpress.planning.options import MOST, Options, whole_number
from modelexpress.planning.tensors import Tensor, from_config, from_headers, stated

# Engines divide the tensors of one kind alike. The first pattern that matches a tensor's name gives its kind.
_KINDS = {
    "encoder": r"vis(ual|ion)|audio|projector",
    "embedding": r"embed_tokens|embeddings|\bwte\b",
    "head": r"lm_head|^output\.",
    "experts": r"\.experts\.",
    "whole": r"norm|\.gate\.|router|expert_gate",
    "latent": r"q_a_proj|kv_a_proj|indexer",  # Every rank has all of these too, but they can be quantised.
    "shared": r"shared_expert",
    "kv": r"\b[kv]_proj",
    "attention": r"attn|attention",
    "mlp": "",
}
_LINEAR = ("experts", "latent", "shared", "kv", "attention", "mlp")
_LAYER = re.compile(r"\b(?:layers|h|blocks)\.(\d+)\.")
OPTIONS = ("dtype", "quantization")


class Sizes:
    def __init__(self, model: Model, options: Options) -> None:
        self.basis = ""  # Says what the sizes rest on, or why there are none.
        self.layers = 0
        self._by_layer: dict[int | None, Counter[str]] = {}
        self._config = model.config
        if model.unknown:
            return
        try:
            self.layers = whole_number(f"num_hidden_layers of {model.name}", stated(model.config, "num_hidden_layers"))
            tensors = from_headers(Path(model.folder))
            self.basis = "from the safetensors headers" if tensors else "estimated from config.json"
            tensors = tensors or from_config(model.config, model.experts, model.quantization)
        except KeyError as missing:
            self.basis, self.layers = f"unknown, since config.json does not state {missing.args[0]}", 0
            return
        online = "" if model.quantization else options.text("quantization").lower()
        if online and "fp8" not in online:
            self.basis += f", before {options.label('quantization')} {online}"
        for tensor in tensors:
            self._add(tensor, 4 if options.text("dtype") in ("float32", "float") else 2, to_fp8="fp8" in online)

    def _add(self, tensor: Tensor, element_bytes: int, *, to_fp8: bool) -> None:
        # Only a draft loads `mtp`, and engines compute rotary tables.
        if re.search(r"\bmtp\b|rotary_emb", tensor.name):
            return
        kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, tensor.name))
        layer = _LAYER.search(tensor.name) if kind != "encoder" else None
        if to_fp8 and kind in _LINEAR and len(tensor.shape) > 1:
            element_bytes = 1
        nbytes = math.prod(tensor.shape) * element_bytes if tensor.fixed_bytes is None else tensor.fixed_bytes
        self._by_layer.setdefault(int(layer[1]) if layer else None, Counter())[kind] += round(nbytes)

    def stages(self, pp: int, variable: str, *, spares_last: bool) -> list[range]:
        """The layers of each pipeline stage. The later stages get any that are left over, but vLLM spares the last."""
        each, spare = divmod(self.layers, pp)
        end = pp - spares_last
        counts = [each + (end - spare <= stage < end) for stage in range(pp)]
        if pp > 1 and self.layers and (given := os.environ.get(variable)):
            counts = [whole_number(f"each part of {variable}", part, least=0) for part in given.split(",")]
            if len(counts) != pp or sum(counts) != self.layers:
                raise SettingsError(f"{variable}={given} must divide {self.layers} layers among {pp} stages")
        return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]

    def held(self, layers: range, ways: Mapping[str, float]) -> int | None:
        """`ways` says among how many ranks each kind is divided. The rank has all of any other kind."""
        if not self.layers:
            return None
        outside = Counter(self._by_layer.get(None, {}))
        is_first, is_last = layers.start == 0, layers.stop == self.layers
        if self._config.get("tie_word_embeddings", not outside["head"]):
            outside["head"] = 0 if is_first else outside["embedding"]
        outside["embedding"] *= is_first
        outside["head"] *= is_last
        total = sum((self._by_layer.get(layer, Counter()) for layer in layers), outside)
        # With fewer key-value heads than ranks, each head is copied.
        kv = min(ways["attention"], stated(self._config, "num_key_value_heads", default=MOST))
        return round(sum(nbytes / {**ways, "kv": kv}.get(kind, 1) for kind, nbytes in total.items()))
