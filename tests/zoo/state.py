"""Describes all the state that a model can reach. It shares no code and no list of names with our discovery."""

import ctypes
import gc
import hashlib
import logging
import types

import numpy as np
import torch

_PLAIN = (bool, int, float, complex, str, bytes, bytearray, type(None), torch.dtype, torch.device, np.generic)
_M_PERTURB = -6
_ADDRESSES = range(1 << 44, 1 << 47)
# Through these the whole process can be reached.
_NOT_THE_MODELS = (type, types.ModuleType, types.CodeType, types.FrameType, logging.Logger)


def fill_fresh_memory():
    """Memory that nothing has written then holds one value, which is not zero, in every process."""
    ctypes.CDLL(None).mallopt(_M_PERTURB, 0xC3)


def differing(ours, theirs):
    return {path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path)}


def describe(model):
    """A short text for each tensor and plain value, by its path from the model."""
    return {path: text for path, thing in reachable(model) if (text := text_of(thing))}


def reachable(model):
    seen, queue = {}, [("model", model)]
    for path, thing in queue:
        if isinstance(thing, _PLAIN):
            yield path, thing
        elif type(thing).__name__ in ("VllmConfig", "Versions"):
            continue  # These differ in every process, so each model would need a second storage load.
        elif not isinstance(thing, _NOT_THE_MODELS) and (id(thing) not in seen or type(thing) is tuple):
            seen[id(thing)] = thing
            yield path, thing
            queue.extend((f"{path}/{step}", inner) for step, inner in _inside(thing))


def text_of(thing):
    if isinstance(thing, _PLAIN):
        return "an address" if type(thing) is int and thing in _ADDRESSES else repr(thing)[:200]
    if isinstance(thing, np.ndarray):
        return _digest(thing.tobytes())
    if isinstance(thing, torch.Tensor) and not thing.is_meta:
        if thing.dtype == torch.int64 and thing.numel() == 1 and thing.item() in _ADDRESSES:
            return "an address"
        flat = torch.empty(thing.shape, dtype=thing.dtype).copy_(thing.detach()).reshape(-1)
        return f"{thing.dtype} {list(thing.shape)} {_digest(flat.view(torch.uint8).numpy())}"
    return _packed_weight(thing) if isinstance(thing, torch.nn.Module) else ""


def _packed_weight(layer):
    """vLLM's CPU kernels keep a matrix in native memory, where only multiplying by it shows its values."""
    state = vars(layer)
    width = state.get("input_size_per_partition") or state.get("input_size") or state.get("embedding_dim")
    is_packed = state.get("cpu_linear", torch.nn.functional.linear) is not torch.nn.functional.linear
    if not is_packed or not width or layer.weight.is_meta or layer.weight.ndim > 2:
        return ""
    probe = torch.linspace(-1, 1, layer.weight.shape[1] if layer.weight.numel() else width)[None]
    return _digest(layer.cpu_linear(probe.to(layer.weight.dtype), layer.weight, None).float().numpy())


def _inside(thing):
    if isinstance(thing, dict):
        return [(key if isinstance(key, str) else f"#{n}", value) for n, (key, value) in enumerate(thing.items())]
    if isinstance(thing, set | frozenset):
        return enumerate(sorted(thing, key=repr))
    if isinstance(thing, list | tuple):
        return enumerate(thing)
    if isinstance(thing, types.FunctionType):
        return enumerate([thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)])
    if type(thing).__dictoffset__:
        own = object.__getattribute__(thing, "__dict__")
        return [*own.items(), *enumerate(inner for inner in gc.get_referents(thing) if inner is not own)]
    return enumerate(gc.get_referents(thing))


def _digest(data):
    return hashlib.sha1(data).hexdigest()[:12]
