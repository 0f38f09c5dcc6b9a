"""Gives vLLM's default loader the fastest reader that is installed. The loader still chooses the files."""

import contextlib
import functools
import importlib.util
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader import default_loader, weight_utils
from vllm.platforms import current_platform

from modelexpress.engines.patching import replaced
from modelexpress.errors import LoadError
from modelexpress.load.vote import Ballot, Verdict, vote
from modelexpress.text import plain

log = logging.getLogger(__name__)

_FAILURE_SECONDS = 120

Tensors = Iterator[tuple[str, torch.Tensor]]


def fastest(config: Any, *, is_draft: bool) -> str:
    """Empty if vLLM's usual reader is the best. The others are collectives, so every rank must read the same files."""
    load, parallel = config.load_config, config.parallel_config
    if load.model_loader_extra_config or load.safetensors_load_strategy is not None:
        return ""  # The user has tuned the usual reader.
    if not current_platform.is_cuda() or is_draft or parallel.pipeline_parallel_size > 1 or parallel.enable_elastic_ep:
        return ""
    return next((name for name in ("instanttensor", "fastsafetensors") if importlib.util.find_spec(name)), "")


def using(name: str) -> contextlib.AbstractContextManager[None]:
    if not name:
        return contextlib.nullcontext()
    usual = default_loader.safetensors_weights_iterator
    return replaced(default_loader, "safetensors_weights_iterator", functools.partial(_read, name, usual))


def _read(
    name: str, usual: Callable[..., Tensors], files: list[str], shows_bar: bool, *args: Any, **options: Any
) -> Tensors:
    """A reader may fail for what the kernel, the file system or the GPU lacks. Then the usual one finishes."""
    reader, seen = getattr(weight_utils, f"{name}_weights_iterator"), set()
    experts = options.get("local_expert_ids")
    if experts is None or "local_expert_ids" in inspect.signature(reader).parameters:  # Otherwise it reads all experts.
        log.info("reading storage with %s", name)
        try:
            for key, tensor in reader(files, shows_bar, **({} if experts is None else {"local_expert_ids": experts})):
                seen.add(key)
                yield key, tensor
            return
        except Exception as error:  # noqa: BLE001  Their errors have no common type.
            _require_that_all_have_failed(name, error)
            log.warning("%s has failed, so vLLM's usual reader goes on: %s", name, plain(str(error)))
    yield from ((key, tensor) for key, tensor in usual(files, shows_bar, *args, **options) if key not in seen)


def _require_that_all_have_failed(name: str, error: Exception) -> None:
    """If this rank went on alone, the others would wait for it in the reader's collectives for ever."""
    try:
        vote([get_world_group().cpu_group], Ballot(Verdict.GO), _FAILURE_SECONDS)
    except RuntimeError:
        raise LoadError(
            f"{name} has failed on only some ranks: {error}. Pass --safetensors-load-strategy lazy to do without it."
        ) from None
