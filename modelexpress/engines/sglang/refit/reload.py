"""Installs a version through SGLang's own steps for an update, and mends what those would leave stale."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.model_loader.utils import set_default_torch_dtype
from torch import nn

from modelexpress.engines.refit.copies import Copies, refill_copies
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
    private.SPLIT_ROUTER: None,
    private.PACKED_MIXER: None,
    private.MIXER_FOR_AITER: None,
}


def install(runner: Any, tensors: Tensors, plan: Plan) -> None:
    steps, tensors = runner.weight_updater, split_experts(tensors) if plan.splits_experts else tensors
    with set_default_torch_dtype(runner.model_config.dtype), torch.no_grad(), keeping_addresses(runner.model):
        steps.begin_weight_update()
        is_loaded, message = steps.load_weights_from_distributed(tensors)
        if failure := steps.end_weight_update(run_post_load=False) if is_loaded else message:
            raise RefitError(failure)
    refill_copies(runner.model, COPIES)


@contextlib.contextmanager
def keeping_addresses(model: nn.Module) -> Iterator[None]:
    """Loaders give some derived tensors new memory, such as MLA's scale, and a captured graph would read the old."""
    tables = [table for layer in model.modules() for table in (vars(layer), layer._buffers)]
    before = [(table, name, old) for table in tables for name, old in table.items() if type(old) is torch.Tensor]
    yield
    of_parameters = functools.cache(lambda: {each.untyped_storage().data_ptr() for each in model.parameters()})
    for table, name, old in before:
        if (new := table.get(name)) is old or type(new) is not torch.Tensor or _form(new) != _form(old):
            continue
        # A view of a parameter has the new values already, and must not be written to.
        if 0 not in old.stride() and old.untyped_storage().data_ptr() not in of_parameters():
            with torch.inference_mode():
                table[name] = old.copy_(new)


def _form(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape
