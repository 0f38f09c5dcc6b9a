"""What TensorRT-LLM says about one load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True, kw_only=True)
class Request:
    model_config: Any
    llm_args: Any
    checkpoint_loader: Any
    checkpoint_dir: str
    native_kwargs: Mapping[str, Any]
    mapping: Any
    engine_identity: Any
    prepare_receiver: Callable[[nn.Module], None]
    protocol: int | None
    is_qualified: bool  # The engine has a profile that lets this model skip its weight transforms.
    server_url: str | None
