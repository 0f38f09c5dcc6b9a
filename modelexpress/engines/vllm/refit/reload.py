"""Installs a version through vLLM's own reload, and closes the gaps in that which would go unnoticed."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.utils.torch_utils import set_default_torch_dtype

from modelexpress.engines.patching import replaced
from modelexpress.engines.refit.copies import Copies, refill_copies
from modelexpress.engines.refit.graphs import keeping_addresses
from modelexpress.engines.refit.plan import Plan
from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.identity.facts import SCOPE
from modelexpress.engines.vllm.identity.fields import MOVES_EXPERTS
from modelexpress.engines.vllm.refit.counting import DirectWrites, awaiting_last_calls, counting_once
from modelexpress.engines.vllm.refit.cpu_reload import refuse_unreloadable_kernels, repacking
from modelexpress.errors import RefitError
from modelexpress.model.contents import ModelContents
from modelexpress.refit.receiver.receiver import Tensors

_HAS_MODES = hasattr(reload, "start_reload")  # From 0.34.
COPIES: Copies = {
    private.COMBINED_GATES: lambda layer, copy: copy.copy_(
        torch.cat([layer.gate.weight, layer.shared_expert_gate.weight])
    ),
    private.INDEXER_IN_FLOAT32: lambda layer, copy: copy.copy_(layer.wk_weights_proj.weight[layer.head_dim :].t()),
    private.MERGED_CONVOLUTIONS: lambda layer, copy: copy.copy_(
        torch.cat([each.weight.flatten(1) for each in (layer.q_conv1d, layer.k_conv1d, layer.v_conv1d)])
    ),
    private.MAMBA_D_IN_BFLOAT16: lambda layer, copy: copy.copy_(layer.D),
}


def refuse_unreloadable(config: Any, model: nn.Module, device: torch.device) -> None:
    if moving := [name for name in MOVES_EXPERTS.split() if getattr(config.parallel_config, name)]:
        raise RefitError(f"{moving[0]} moves experts while serving, and a reload would fill their first slots")
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        raise RefitError("vLLM's reload does not support offloaded weights. Start it without CPU offload.")
    if not _HAS_MODES and hasattr(model, "process_weights_after_loading"):
        raise RefitError(f"this vLLM's reload does not redo what {type(model).__name__} derives. Use 0.34 or later.")
    if vars(config.kernel_config).get(private.MONOKERNEL.name):
        raise RefitError("a monokernel decodes from its own copies of the weights. Start vLLM without --monokernel.")
    has_graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    if not _HAS_MODES and has_graphs and any("w13_weight" in vars(layer) for layer in model.modules()):
        raise RefitError(
            "this vLLM's reload moves Triton's MXFP4 experts away from where its CUDA graphs read them. "
            "Use 0.34 or later, or start it with --enforce-eager."
        )
    if device.type == "cpu":
        refuse_unreloadable_kernels(model, config.model_config.dtype)


def keeps_first_scales(attention: Any) -> bool:
    """Only a few kernels are known to read the scales anew at each step. Their subclasses may bring other kernels."""
    kind = type(vars(attention).get("impl")).__name__
    if kind in ("FlashAttentionImpl", "FlashAttentionDiffKVImpl"):
        return bool(attention.impl.vllm_flash_attn_version == 4)
    return kind not in ("TritonAttentionImpl", "CPUAttentionBackendImpl")


def install(model: Any, model_config: Any, device: torch.device, tensors: Tensors, plan: Plan) -> None:
    """Every tensor keeps its address. After a failure the model holds a mixture, and can be reloaded again."""
    materialize, rebuilds_kernels = meta.materialize_meta_tensor, model_config.quantization and not _HAS_MODES

    def zeroed(tensor: torch.Tensor) -> Any:
        """Padding is never loaded, and would be whatever the memory held."""
        made = materialize(tensor)
        if made.shape in plan.padded_shapes or not made.is_contiguous():
            made.untyped_storage().fill_(0)
        return made

    with (
        torch.no_grad(),
        _keeping(model, plan.idle_buffers),
        keeping_addresses(model, lambda: _kernel_tensors(model) if rebuilds_kernels else {}),
        set_default_torch_dtype(model_config.dtype),
        replaced(meta, "materialize_meta_tensor", zeroed),
        counting_once(plan.loader_calls),
        repacking(model) if device.type == "cpu" else contextlib.nullcontext(),
    ):
        try:
            reload.start_reload(model) if _HAS_MODES else reload.initialize_layerwise_reload(model)
            with (
                awaiting_last_calls(plan.overfilled),
                DirectWrites(model).followed() if plan.writes_directly else contextlib.nullcontext(),
            ):
                model.load_weights(iter(tensors))
            if _HAS_MODES:
                reload.finish_reload(model, model_config, device)
            else:
                reload.finalize_layerwise_reload(model, model_config)
        except BaseException:
            _abandon(model)
            raise
    refill_copies(model, COPIES)


def _kernel_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Before 0.34, a reload builds the kernel of quantised experts anew, with new scales and constants."""
    methods = nn.Module()
    vars(methods)["of_experts"] = [each.quant_method for each in model.modules() if isinstance(each, RoutedExperts)]
    return ModelContents(methods, SCOPE).tensors


@contextlib.contextmanager
def _keeping(model: nn.Module, buffers: Sequence[str]) -> Iterator[None]:
    saved = [(buffer, buffer.clone()) for name, buffer in model.named_buffers() if name in buffers]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)


def _abandon(model: nn.Module) -> None:
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.can_load() and info.kernel_tensors is not None:
            private.RESTORE_LAYER.of(layerwise)(layer, info)
        info.reset()
