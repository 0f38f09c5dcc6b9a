"""What this package keeps for the life of an engine's process. `process` is the only module-level state."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.caches import Caches
from modelexpress.engines.load.drafts import SharedModel, without_own_copies
from modelexpress.engines.load.models import reclaim
from modelexpress.engines.patching import Arguments, Hook, wrapped
from modelexpress.errors import ModelExpressError, RefitError
from modelexpress.model.device.accelerator import device_in_use
from modelexpress.parts.division import ExpertLayer
from modelexpress.refit.names import Publication
from modelexpress.serve.share import Share
from modelexpress.serve.worker import Worker
from modelexpress.settings import Settings
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

ExpertLayers = Callable[[nn.Module], Sequence[ExpertLayer]]
Gather = Callable[[bytes], list[bytes]]


class Versioned(Protocol):
    """A model that goes on sharing through refits."""

    model: nn.Module

    def reloading(self, *, will_share: bool) -> contextlib.AbstractContextManager[None]: ...

    def share(self, worker: Worker, publication: Publication, kept: list[str]) -> None: ...


class EngineProcess:
    """Withdraws shares before the engine changes or frees their weights, and offers them again if they are intact."""

    def __init__(self) -> None:
        self.caches = Caches(self.worker)
        self.version: Publication | None = None  # Set once the weights are a run's, and no longer the checkpoint's.
        self.generation_block = contextlib.ExitStack()  # Closing it lets a model generate again after a failed refit.
        self.versions: Versioned | None = None  # For a framework that fills the model without showing it to us.
        self._workers: dict[Settings, Worker] = {}
        self._shares: dict[Share, SharedModel] = {}
        self._expert_layers: dict[tuple[int, int], str] = {}  # By the model, and the address of a tensor of experts.
        self._asleep = False

    def worker(self, settings: Settings | None = None) -> Worker:
        """A model and its draft share one worker, so that a missing registry is waited for once."""
        settings = settings or Settings()
        if settings not in self._workers:
            self._workers[settings] = Worker(settings, device_in_use())
        return self._workers[settings]

    def watch(
        self,
        model: nn.Module,
        worker: Worker,
        share: Share,
        install_hooks: Callable[[], None],
        *,
        warms_up: bool = True,
    ) -> None:
        try:
            attempt(install_hooks)
            # RL frameworks call the model's `load_weights` directly, without telling the engine.
            if hasattr(model, "load_weights"):
                vars(model)["load_weights"] = attempt(lambda: wrapped(model.load_weights, withdraw, None))
            if warms_up:
                attempt(share.shard.weights.note_fragments)
            self._shares[share] = SharedModel(model, worker, share)
        except ModelExpressError as error:
            log.warning("not sharing %s, as changes to it would go unseen: %s", share.shard, error)
            worker.drop(share)

    def drop(self, share: Share) -> None:
        """Withdraws the share for good and lets go of its weights, so that the engine can free them."""
        if shared := self._shares.pop(share, None):
            shared.worker.drop(share)
            share.shard.weights.release()

    def drop_shares_of(self, model: nn.Module | None) -> None:
        for share in [share for share, shared in self._shares.items() if shared.model is model]:
            self.drop(share)

    def free_draft_copies(self) -> None:
        """Before the engine measures how much memory is left. The main model is the first that it loads."""
        models = list(self._shares.values())
        for draft in models[1:]:
            try:
                attempt(functools.partial(self._free_copies_of, draft, models[0]))
            except ModelExpressError as error:
                log.warning("not sharing %s: %s", draft.share.shard, error)
                self.drop(draft.share)

    def _free_copies_of(self, draft: SharedModel, main: SharedModel) -> None:
        if not draft.share.is_withdrawn and (shard := without_own_copies(draft, main)):
            shard.weights.note_fragments()
            share = draft.worker.replace(draft.share, shard)
            self._shares[share] = draft._replace(share=share)
            self.drop(draft.share)
            reclaim(torch.device(shard.weights.device.kind))

    def drop_all(self) -> None:
        for share in list(self._shares):
            self.drop(share)
        self._asleep, self.version = False, None

    def shut_down(self) -> None:
        """Lets the present readers finish first. The process may go on to start another engine."""
        for worker in self._workers.values():
            worker.drop_once_read(worker.settings.drain_timeout)
        self.drop_all()
        self.versions = None
        self.caches.close()

    def withdraw(self) -> None:
        for share in self._shares:
            share.withdraw()

    @contextlib.contextmanager
    def moving(self, rows: Sequence[torch.Tensor], experts: Sequence[int]) -> Iterator[None]:
        """The body puts these logical experts in the slots of the layer that has these tensors."""
        with contextlib.ExitStack() as stack:
            for share, shared in self._shares.items():
                if layer := self._expert_layers.get((id(shared.model), rows[0].data_ptr())):
                    stack.enter_context(share.moving(layer, experts))
            yield

    def follow_experts(self, model: nn.Module, share: Share | None, layers: ExpertLayers, gather: Gather) -> None:
        """Every rank of a replica whose experts can move must call this, even one that shares nothing."""
        parts = share.shard.parts if share else None
        ours = parts.to_wire(peer_pb2.PartsRequest()).parts if parts else ()
        for listed in gather(peer_pb2.Parts(parts=[p for p in ours if p.HasField("expert")]).SerializeToString()):
            if parts:
                parts.learn(peer_pb2.Parts.FromString(listed).parts)
        for layer in layers(model) if share else ():
            tensors = model.get_submodule(layer.path).parameters()
            self._expert_layers |= {(id(model), tensor.data_ptr()): layer.path for tensor in tensors}

    def sleep(self) -> None:
        self._asleep = True
        self.withdraw()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if self._asleep and (tags is None or "weights" in tags):
            self._asleep = False
            self.check("sleep")

    def require_awake(self) -> None:
        """The memory of sleeping weights is unmapped, and touching it would crash the worker."""
        if self._asleep:
            raise RefitError(
                "its weights are asleep. First call /wake_up?tags=weights, or SGLang's /resume_memory_occupation."
            )

    def check(self, after: str, *, only_withdrawn: bool = False) -> None:
        """Offers each share whose digests still match. That rules out a deep sleep and a reload of other weights."""
        for share in [] if self._asleep else self._shares:
            if only_withdrawn and not share.is_withdrawn:
                continue
            try:
                attempt(functools.partial(share.offer_if_intact, after))
            except ModelExpressError as error:
                log.warning("not sharing %s: %s", share.shard, error)
                share.withdraw()


process = EngineProcess()


def withdraw(arguments: Arguments) -> None:
    process.withdraw()


def check(after: str) -> Hook:
    return lambda arguments: process.check(after)


def before_sizing_caches(arguments: Arguments) -> None:
    process.free_draft_copies()


def after_warm_up(arguments: Arguments) -> None:
    process.check("warm-up")
    process.free_draft_copies()  # Some drafts are given the main model's tensors only with their caches.
    process.caches.warmed_up()
