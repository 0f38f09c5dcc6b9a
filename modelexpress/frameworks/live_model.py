"""Guards a model that a framework's own code fills, and that we are never handed."""

import re
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modelexpress.engines.process import process
from modelexpress.errors import RefitError
from modelexpress.model.build.operations import written
from modelexpress.refit.receiver.deferred import Deferred

_SCALE = re.compile(r"\.(q|k|v|prob)_scale$")


class DroppedWrites(TorchDispatchMode):
    """While it is active, this thread writes only to tensors that it has made since.

    Loading code turns stand-ins into values of its own, such as scales, and would put those in the model.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: set[int] = set()
        self._aimed_at: set[int] = set()

    def unwritten(self, model: nn.Module) -> list[str]:
        """The parameters that nothing would have written to, but for the scales that attention makes itself."""
        named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.numel()]
        return [name for name, each in named if not _storages([each]) <= self._aimed_at and not _SCALE.search(name)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        changed = written(func, args, kwargs)
        self._aimed_at |= _storages([tensor for tensor in changed if not isinstance(tensor, Deferred)])
        if any(isinstance(tensor, Deferred) for tensor in given):  # A stand-in notes the read, and writes nothing.
            return func(*args, **kwargs)
        if not _storages(changed) <= self._made:
            return changed[0] if func._schema.returns else None
        result = func(*args, **kwargs)
        # This is how torch.tensor() presents the tensor that it has just made.
        is_new = func is torch.ops.aten.lift_fresh.default
        self._made |= _storages(tree_leaves(result)) - (set() if is_new else _storages(given))
        return result


def _storages(values: list[Any]) -> set[int]:
    dense = [value for value in values if isinstance(value, torch.Tensor) and value.layout == torch.strided]
    return {tensor.untyped_storage()._cdata for tensor in dense}


def refuse_to_generate(fault: str) -> None:
    """Until `allow_generating`, any vLLM model in this process raises. Even with CUDA graphs, each step calls the
    module that computes the logits."""

    def refuse(module: nn.Module, inputs: object) -> None:
        if type(module).__module__.startswith("vllm."):
            raise RefitError(f"{fault}, so this rank must not generate until a refit succeeds")

    allow_generating()
    process.generation_block.enter_context(nn.modules.module.register_module_forward_pre_hook(refuse))


def allow_generating() -> None:
    process.generation_block.close()
