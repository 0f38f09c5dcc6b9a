"""Installs a version through SGLang's own steps for an update, and mends what those would leave stale."""

from typing import Any

import torch
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import nn

from modelexpress.engines.refit.copies import Copies, refill_copies
from modelexpress.engines.refit.graphs import keeping_addresses
from modelexpress.engines.refit.plan import Plan
from modelexpress.engines.sglang import private
from modelexpress.engines.sglang.refit.planning import split_experts
from modelexpress.errors import RefitError
from modelexpress.refit.receiver.receiver import Tensors


def _pad_mixer(layer: Any, copy: torch.Tensor) -> None:
    from sglang.kernels.ops.gemm.hc_mix_splitk import permute_pad_up_weight  # It needs a GPU's libraries.

    copy.copy_(permute_pad_up_weight(layer.input_mix_weight_up.weight, layer.hc_count))


COPIES: Copies = {
    private.ROUTER_SCALE_IS_FUSED: lambda layer, is_fused: is_fused and layer.fuse_scale(),
    private.Q_NORM_IN_FLOAT32: lambda layer, copy: copy.copy_(layer.q_norm.weight),
    private.K_NORM_IN_FLOAT32: lambda layer, copy: copy.copy_(layer.k_norm.weight),
    private.NORMS_IN_BFLOAT16: lambda layer, both: (
        both[0].copy_(layer.q_norm.weight),
        both[1].copy_(layer.k_norm.weight),
    ),
    private.CONVOLUTION_AS_A_MATRIX: lambda layer, copy: copy.copy_(layer.downsample.weight.movedim(1, -1).flatten(1)),
    private.SCALED_POSITIONS: lambda layer, by_size: by_size.clear(),
    private.PADDED_MIXER: _pad_mixer,
    private.GATHERED_QUERIES: None,
    private.SPLIT_ROUTER: None,
    private.PACKED_MIXER: None,
    private.MIXER_FOR_AITER: None,
}


def install(runner: Any, tensors: Tensors, plan: Plan) -> None:
    steps, tensors = runner.weight_updater, split_experts(tensors) if plan.splits_experts else tensors
    with (
        set_default_torch_dtype(runner.model_config.dtype),
        torch.no_grad(),
        keeping_addresses(runner.model, lambda: derived_tensors(runner.model)),
    ):
        steps.begin_weight_update()
        is_loaded, message = steps.load_weights_from_distributed(tensors)
        if failure := steps.end_weight_update(run_post_load=False) if is_loaded else message:
            raise RefitError(failure)
    refill_copies(runner.model, COPIES)


def derived_tensors(model: nn.Module) -> dict[tuple[nn.Module, str], torch.Tensor]:
    """Loaders give some of these new memory, such as MLA's scale."""
    tables = ((layer, table) for layer in model.modules() for table in (vars(layer), layer._buffers))
    return {
        (layer, name): each for layer, table in tables for name, each in table.items() if type(each) is torch.Tensor
    }
