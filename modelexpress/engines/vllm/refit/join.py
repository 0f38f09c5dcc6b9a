"""Starts a replica at its run's version: from peers, else from the trainer, and never from the checkpoint."""

import contextlib
import functools
import logging
from typing import Any

from torch import nn
from vllm.model_executor.model_loader import BaseModelLoader

from modelexpress.engines.process import process
from modelexpress.engines.refit.plan import for_main_model, plan_models
from modelexpress.engines.vllm.hooks import install_hooks
from modelexpress.engines.vllm.load.storage import AtVersion
from modelexpress.engines.vllm.ranks import Ranks
from modelexpress.engines.vllm.refit.planning import plan
from modelexpress.engines.vllm.refit.versions import unversioned_identity
from modelexpress.errors import LoadError, RefitError
from modelexpress.load.target import Agreement
from modelexpress.refit.names import Publication
from modelexpress.refit.receiver.latest import resolve
from modelexpress.refit.receiver.receiver import Receiver
from modelexpress.refit.receiver.stored import receiver_for
from modelexpress.refit.run.run import Version
from modelexpress.refit.run.stored import run_for
from modelexpress.settings import StorageSettings

log = logging.getLogger(__name__)


def joined_version(worker: object) -> str:
    return process.version.version if process.version else ""


def trainer_as_storage(config: Any, prefix: str, settings: StorageSettings) -> "_Trainer | None":
    """None without MX_RUN. Every rank votes, in case only some have it."""
    agree = Agreement(Ranks(config, config.model_config), "cannot join its run")

    def propose() -> str:
        if not settings.run:
            return ""
        publication = resolve(settings.run, unversioned_identity(config, prefix), process.worker())
        return f"{publication.published_ms:020} {publication.revision}"  # The vote takes the greatest text.

    def require_run() -> None:
        if settings.run.partition("@")[0] != publication.run:
            raise LoadError(
                f"MX_RUN is {settings.run!r} on this rank, and {publication.run!r} on another. Set it alike."
            )

    if not (chosen := Publication.of(agree.on_text(propose).partition(" ")[2])):
        return None
    publication = chosen
    agree.on(require_run)
    log.info("joining at %s", publication)
    install_hooks(config)
    process.version = publication
    return _Trainer(config, settings, publication, agree)


class _Trainer(AtVersion):
    def __init__(self, config: Any, settings: StorageSettings, publication: Publication, agree: Agreement) -> None:
        super().__init__(config, settings, publication.revision)
        self._publication, self._agree = publication, agree

    def require_weight_files(self, reason: str) -> None:
        try:
            self._found = self._agree.on(self._find)
        except LoadError as error:
            raise LoadError(
                f"nobody can supply {self._publication}. Peers: {reason}. The trainer: {error}. "
                "Start this replica again when the run has a version."
            ) from None

    def _find(self) -> Version:
        version = run_for(self._publication.run, process.worker()).find(self._publication.version)
        if version.publication != self._publication:
            raise RefitError("it has since published other weights under that name")
        return version

    def loader(self) -> Any:
        return _TrainerLoader(self._load_config, self._found, self._agree)


class _TrainerLoader(BaseModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any, version: Version, agree: Agreement) -> None:
        super().__init__(load_config)
        self._version, self._agree = version, agree
        self._pulled = contextlib.ExitStack()

    def load_model(self, **arguments: Any) -> Any:
        with self._pulled:  # Online quantisation reads some tensors only after `load_weights` has returned.
            return super().load_model(**arguments)

    def download_model(self, model_config: Any) -> None:
        """There are no files."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        receiver = receiver_for(self._version.publication.run, process.worker())
        self._pulled.callback(receiver.close)
        self._agree.on(lambda: self._pull(receiver, model))
        model.load_weights(iter(for_main_model(self._pulled.enter_context(receiver.tensors()))))

    def _pull(self, receiver: Receiver, model: nn.Module) -> None:
        planned = plan_models(receiver, self._version, functools.partial(plan, model, self._version, "", ()))
        with receiver.run.hold_version(self._version.publication.version, is_awaited=False):
            receiver.pull(self._version)
        planned.check(receiver)
