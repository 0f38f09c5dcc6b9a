"""What SGLang's compile caches depend on."""

import os
from pathlib import Path
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.environ import envs

from modelexpress.engines.caches import Description
from modelexpress.engines.sglang.fields import SGLANG
from modelexpress.engines.sglang.hooks import install_hooks
from modelexpress.engines.sglang.identity import read_namespace, worker_rank
from modelexpress.identity.source import exact


def describe(model_name: str, model_config: Any, device: torch.device) -> Description:
    install_hooks()
    sizes = runtime_context.get_server_args().tp_size, 1, 1
    model = SGLANG.identity(
        model_name, sizes=sizes, dtype=model_config.dtype, quantization=model_config.quantization, settings={}
    )
    # Its tuning results are keyed on the model's path, the sizes and the back ends, and its graphs on their source.
    at = runtime_context.get_parallel()
    key = {"model path": exact(model_config.model_path), "sizes": f"{at.pp_size} {at.attn_dp_size} {at.moe_ep_size}"}
    for config in map(read_namespace, ("exec.graph", "exec.kernel", "exec.moe")):
        key |= {name: exact(repr(value)) for name, value in SGLANG.changed(config, config.declared).items()}
    # Most of its warm-up goes to the libraries' kernels, so those are what a cold fleet waits for.
    root = Path(os.path.abspath(os.path.expanduser(envs.SGLANG_CACHE_DIR.get())))
    return Description(model, key, root, str(worker_rank()), device, compiles=False)
