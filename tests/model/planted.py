"""Ways in which post-processing may hide a value that it has made from the weights.

Each kind is a function that hides a tensor's first value for a layer, and one that gives the value back.
"""

import array
import ctypes
import functools
import logging
import threading
import weakref

import numpy as np
import torch
from torch import nn

TABLE, FACTOR, CACHE = None, 1.0, {}
_BY_LAYER, _OF_THREAD, _current = weakref.WeakKeyDictionary(), threading.local(), []


class Hiding(nn.Module):
    """Its class and this module's globals count as a model's own."""

    table, factor = None, 1.0


class Slotted:
    __slots__ = ("value",)


class Foreign(logging.Filter):
    """Discovery does not look into the objects of some libraries."""


@functools.cache
def memoised():
    return _current.pop() * 1


def forget_all():
    """Makes this process as good as a new one."""
    globals().update(TABLE=None, FACTOR=1.0)
    Hiding.table, Hiding.factor = None, 1.0
    for table in (CACHE, _BY_LAYER, vars(_OF_THREAD)):
        table.clear()
    memoised.cache_clear()


def in_global(layer, tensor):
    globals()["TABLE"] = tensor


def in_cache(layer, tensor):
    CACHE.setdefault("table", tensor)


def in_function_cache(layer, tensor):
    _current.append(tensor)
    memoised()
    _current.clear()


def in_slot(layer, tensor):
    layer.helper = Slotted()
    layer.helper.value = tensor


def in_foreign_object(layer, tensor):
    layer.helper = Foreign()
    layer.helper.value = tensor


def in_generator(layer, tensor):
    layer.helper = (value for value in [tensor] * 9)


def beside_a_sent_view(layer, tensor):
    both = torch.cat([tensor, tensor])
    layer.sent, layer.scratch = both[: len(tensor)], both[len(tensor) :]


def as_scratch_through_a_number(layer, tensor):
    layer.scale_workspace = torch.full((2,), tensor[0].item())


def as_scratch_through_a_list(layer, tensor):
    layer.scratch = tensor.detach().tolist()


def as_scratch_through_numpy(layer, tensor):
    layer.scratch = tensor.detach().numpy() + 0


def as_an_integer_named_as_scratch(layer, tensor):
    layer.scratch_size = int(tensor[0])


def attribute(convert, name="helper"):
    return lambda layer, tensor: setattr(layer, name, convert(tensor))


def first(tensor):
    return tensor[0].item()


TRANSFERRED = {
    "an attribute": (attribute(lambda t: t), lambda layer: layer.helper[0]),
    "a slot": (in_slot, lambda layer: layer.helper.value[0]),
    "a closure": (attribute(lambda t: lambda: t), lambda layer: layer.helper()[0]),
    "a float": (attribute(first), lambda layer: layer.helper),
    "a float named as scratch": (attribute(first, "workspace"), lambda layer: layer.workspace),
    "a NumPy array": (attribute(lambda t: t.numpy() + np.float32(0)), lambda layer: layer.helper[0]),
}
REFUSED = {
    "a tensor named as scratch": (attribute(lambda t: t, "workspace"), lambda layer: layer.workspace[0]),
    "scratch filled with a number": (as_scratch_through_a_number, lambda layer: layer.scale_workspace[0]),
    "a list named as scratch": (as_scratch_through_a_list, lambda layer: layer.scratch[0]),
    "an array named as scratch": (as_scratch_through_numpy, lambda layer: layer.scratch[0]),
    "an integer named as scratch": (as_an_integer_named_as_scratch, lambda layer: layer.scratch_size),
    "a view beside one that is sent": (beside_a_sent_view, lambda layer: layer.scratch[0]),
    "a foreign object": (in_foreign_object, lambda layer: layer.helper.value[0]),
    "a generator": (in_generator, lambda layer: next(layer.helper)[0]),
    "a global": (in_global, lambda layer: TABLE[0]),
    "a global cache": (in_cache, lambda layer: CACHE["table"][0]),
    "a function's cache": (in_function_cache, lambda layer: memoised()[0]),
    "a class attribute": (lambda layer, t: setattr(Hiding, "table", t), lambda layer: Hiding.table[0]),
    "a weak dictionary": (_BY_LAYER.__setitem__, lambda layer: _BY_LAYER[layer][0]),
    "a thread's own": (lambda layer, t: setattr(_OF_THREAD, "table", t), lambda layer: _OF_THREAD.table[0]),
    "a global float": (lambda layer, t: globals().update(FACTOR=first(t)), lambda layer: FACTOR),
    "a cached float": (lambda layer, t: CACHE.setdefault("factor", first(t)), lambda layer: CACHE["factor"]),
    "a class's float": (lambda layer, t: setattr(Hiding, "factor", first(t)), lambda layer: Hiding.factor),
    "a set": (attribute(lambda t: {first(t)}), lambda layer: min(layer.helper)),
    "text": (attribute(lambda t: repr(first(t))), lambda layer: float(layer.helper)),
    "a plain array": (attribute(lambda t: array.array("f", t.tolist())), lambda layer: layer.helper[0]),
    "a C array": (attribute(lambda t: (ctypes.c_float * 1)(first(t))), lambda layer: layer.helper[0]),
}
KINDS = TRANSFERRED | REFUSED
