"""Makes TRL's trainers update their vLLM server with refits. TRL has no hook, so three methods are replaced."""

import contextlib
import itertools
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration

from modelexpress.engines.vllm.refit.driver import update_vllm
from modelexpress.errors import SettingsError
from modelexpress.frameworks.together import together
from modelexpress.load.vote import Ballot, Verdict, vote
from modelexpress.refit.trainer.trainer import Trainer
from modelexpress.settings import Settings

# These two would set up NCCL, and refuse a server that quantises as it loads.
_SET_UP = ("init_communicator", "_check_weight_transfer")
_EXPORT = "_iter_named_params"
_sync_as_trl_does = VLLMGeneration.sync_weights


def enable(*, run: str = "", deltas: bool = False, urls: str | list[str] = "", **settings: Any) -> None:
    """Call it on every rank, before making the trainer. `urls` names the servers, if TRL's address is a router's."""
    given = Settings(**settings)
    if not given.server_address:
        raise SettingsError("MX_SERVER_ADDRESS is not set")
    if not (hasattr(VLLMGeneration, _EXPORT) and all(hasattr(VLLMClient, method) for method in _SET_UP)):
        raise SettingsError("this release of TRL sends its weights in a way that we do not know. Use 1.21.")

    # A refit that fails takes a number too, so that the ranks agree on the next one.
    jobs: weakref.WeakKeyDictionary[Any, tuple[Trainer, Iterator[int]]] = weakref.WeakKeyDictionary()
    groups: list[dist.ProcessGroup] = []

    def begin_job(generation: Any) -> None:
        while jobs:  # An earlier job of this process holds a copy of its model, and may have the same name.
            jobs.popitem()[1][0].close()
        if not groups and dist.is_initialized():
            groups.append(dist.new_group(backend="gloo"))
        name = vote(groups, Ballot(Verdict.GO, run or f"trl-{secrets.token_hex(6)}")).text
        with contextlib.ExitStack() as opened:
            made: list[Trainer] = []
            together(groups, lambda: made.append(opened.enter_context(Trainer(name, settings=given))))
            jobs[generation] = made[0], itertools.count()
            weakref.finalize(generation, opened.pop_all().close)

    def sync_weights(generation: Any) -> None:
        if generation.mode != "server" or generation.lora_sync:
            _sync_as_trl_does(generation)
            return
        if generation not in jobs:
            begin_job(generation)
        trainer, versions = jobs[generation]
        weights, base = getattr(generation, _EXPORT)(), trainer.version if deltas else None
        with torch.no_grad():
            together(groups, lambda: trainer.publish(next(versions), weights, base=base))
        together(
            groups, lambda: None if trainer.rank else update_vllm(trainer, urls or generation.vllm_client.base_url)
        )

    VLLMGeneration.sync_weights = sync_weights
    for method in _SET_UP:
        setattr(VLLMClient, method, lambda client, device=None: None)
