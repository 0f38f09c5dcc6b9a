"""TensorRT-LLM does not tell a checkpoint loader about weight updates, so the model's own methods are wrapped."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def before_reload(model: nn.Module, notify: Callable[[], None]) -> Callable[[], None]:
    """Calls `notify` before an update replaces or overwrites a tensor. Returns a function that ends this."""
    # `pre_reload_weights` allocates parameters anew, and a share would keep the old ones beside them.
    places = [(module, "pre_reload_weights") for module in model.modules() if hasattr(module, "pre_reload_weights")]
    places.append((model, "load_weights"))
    changes = [
        (vars(module), name, vars(module).get(name), _wrap(getattr(module, name), notify)) for module, name in places
    ]
    for attributes, name, _, wrapper in changes:
        attributes[name] = wrapper

    def unwrap() -> None:
        for attributes, name, own, wrapper in changes:
            if attributes.get(name) is wrapper:
                del attributes[name]
                if own:
                    attributes[name] = own

    return unwrap


def _wrap(method: Callable[..., Any], notify: Callable[[], None]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        notify()
        return method(*args, **kwargs)

    # The engine picks the arguments with `getfullargspec`, which does not see through `functools.wraps`.
    vars(wrapper)["__signature__"] = inspect.signature(method)
    return wrapper
