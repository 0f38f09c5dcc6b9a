"""Shares a rank's weights under the version that a refit has installed."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import nn

from modelexpress.engines.boundary import attempt
from modelexpress.engines.process import process
from modelexpress.engines.vllm.hooks import install_hooks
from modelexpress.engines.vllm.identity.derive import source_identity
from modelexpress.engines.vllm.load.adapter import VllmAdapter
from modelexpress.engines.vllm.load.storage import AtVersion
from modelexpress.errors import ModelExpressError
from modelexpress.identity.source import SourceIdentity
from modelexpress.model.discover import FirstLoad
from modelexpress.model.weights import Weights
from modelexpress.pieces.manifest import Manifest
from modelexpress.refit.names import Publication
from modelexpress.serve.share import Shard, Share
from modelexpress.serve.worker import Worker
from modelexpress.settings import StorageSettings
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

_ATTRIBUTE = "_modelexpress_versions"


def unversioned_identity(config: Any, prefix: str) -> SourceIdentity:
    return source_identity(config, config.model_config, AtVersion(config, StorageSettings(), ""), prefix)


class Versions:
    """Made before the model is built, which edits the configs that the identity is taken from."""

    def __init__(self, config: Any, prefix: str, adapter: VllmAdapter) -> None:
        self._config, self._adapter = config, adapter
        self._obstacle = ""
        self._share: Share | None = None
        self._reloaded: tuple[Weights, Future[Manifest]] | None = None
        with self._noting_obstacle():
            self._identity = attempt(lambda: unversioned_identity(config, prefix))

    @staticmethod
    def of(model: nn.Module) -> "Versions | None":
        """None if another loader built the model."""
        found: Versions | None = vars(model).get(_ATTRIBUTE)
        return found

    def note_loaded(self, share: Share | None) -> None:
        """Before the model has served. After a pull, its weights have been packed for a CPU's kernels already."""
        self._share = share
        with self._noting_obstacle(), self._adapter.unpacked():
            # A refit may write a tensor that the first load left untouched.
            weights = attempt(lambda: self._adapter.discover(whole=True))
            tables = {name: tensor for name, tensor in weights.derived.items() if name.endswith(".cos_sin_cache")}
            places = frozenset(share.shard.manifest.scalars if share else weights.scalars)
            self._first = FirstLoad(weights.layout, places, tables)

    def attach(self, model: nn.Module) -> None:
        self.model = model
        vars(model)[_ATTRIBUTE] = process.versions = self

    @contextlib.contextmanager
    def _noting_obstacle(self) -> Iterator[None]:
        try:
            yield
        except ModelExpressError as error:
            self._obstacle = self._obstacle or str(error)

    @contextlib.contextmanager
    def reloading(self, *, will_share: bool) -> Iterator[None]:
        """Ends the share of the old version for good, even if the reload fails."""
        if self._share:
            process.drop(self._share)
        self._share = self._reloaded = None
        # A second thread takes the digests while this one packs the weights for a CPU's kernels. Both have ended
        # when the engine resumes, so serving cannot change what is digested.
        with ThreadPoolExecutor(1) as pool, self._adapter.unpacked():
            yield
            if will_share and not self._obstacle:
                with self._noting_obstacle():
                    weights = attempt(lambda: self._adapter.rediscover(self._first))
                    self._reloaded = weights, pool.submit(weights.take_manifest)

    def share(self, worker: Worker, publication: Publication, kept: list[str]) -> None:
        """A version names the weights only if no parameter has `kept` older values."""
        reloaded, self._reloaded = self._reloaded, None
        if reloaded is None or kept:
            log.warning("%s is installed but not shared: %s", publication, self._obstacle or f"it leaves out {kept[0]}")
            return
        weights, manifest = reloaded

        def publish() -> None:
            adapter, identity = self._adapter, dataclasses.replace(self._identity, revision=publication.revision)
            summary = peer_pb2.Summary(origin="trainer", bytes=weights.pieces.nbytes)
            summary.shard, summary.experts = adapter.describe()
            shard = Shard(identity, adapter.worker_rank(), weights, manifest.result(), adapter.hints(whole=True))
            share = worker.offer(shard, summary)
            process.watch(self.model, worker, share, lambda: install_hooks(self._config), warms_up=False)
            self._share = share

        try:
            attempt(publish)
        except ModelExpressError as error:
            log.warning("%s is installed but not shared: %s", publication, error)
