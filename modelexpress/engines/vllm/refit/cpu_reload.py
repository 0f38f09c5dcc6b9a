"""What vLLM's own reload leaves undone on its CPU backend, each of which gives wrong outputs and no error."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from modelexpress.engines.patching import replaced
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.identity.facts import SCOPE
from modelexpress.errors import RefitError
from modelexpress.model.contents import ModelContents


def refuse_unreloadable_kernels(model: nn.Module, dtype: torch.dtype) -> None:
    """The int8 kernel would point at scales that the reload has freed, and MLA on AMX frees a weight that it needs."""
    contents = ModelContents(model, SCOPE)
    if dtype == torch.float16 and any(path.endswith(".impl.sinks") for path in contents.tensors):
        raise RefitError("vLLM's CPU attention keeps a copy of float16 sinks. Serve this run with --dtype bfloat16.")
    for path, kind in contents.classes.items():
        if kind == "CPUInt8ScaledMMLinearKernel":
            raise RefitError(f"vLLM cannot reload its CPU kernel for int8, at {path}. Serve this run in 16 bits.")
        if kind == "AMXMLAImpl":
            raise RefitError(f"vLLM cannot reload its AMX kernel for MLA, at {path}. Use --attention-backend CPU_MLA.")


@contextlib.contextmanager
def repacking(model: nn.Module) -> Iterator[None]:
    """vLLM packs experts only at the first load, and skips a head that is tied to the embeddings."""
    set_up = private.SET_UP_EXPERTS.of(UnquantizedFusedMoEMethod)

    def set_up_and_pack(method: Any, layer: nn.Module, w13: Any, w2: Any) -> None:
        is_reload = method.moe_kernel is not None
        set_up(method, layer, w13, w2)
        if is_reload:
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    with replaced(UnquantizedFusedMoEMethod, private.SET_UP_EXPERTS.name, set_up_and_pack):
        yield
    for layer in model.modules():
        packs_itself = hasattr(layer, "process_weights_after_loading")  # From 0.35.
        if isinstance(layer, ParallelLMHead) and "cpu_linear" in vars(layer) and not packs_itself:
            layer.quant_method.process_weights_after_loading(layer)
