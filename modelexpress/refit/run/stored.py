"""Finds the versions of a run in an object store, for rollouts that cannot reach the trainer."""

import contextlib
import time
from dataclasses import dataclass

from modelexpress import p2p_pb2
from modelexpress.errors import RefitError, SourceError
from modelexpress.refit import packing
from modelexpress.refit.names import Publication, trainer_identity
from modelexpress.refit.run.bucket import LATEST, Bucket, rank_key, version_key
from modelexpress.refit.run.catalog import Catalog
from modelexpress.refit.run.run import Run, Version
from modelexpress.registry import labels
from modelexpress.registry.client.catalog import listed
from modelexpress.serve.worker import Worker
from modelexpress.text import plain
from modelexpress.threads import on_each
from modelexpress.wire import refit_pb2 as pb

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class StoredVersion(Version):
    ranks: list[pb.StoredRank]


class StoredRun(Run):
    """A stored version never changes or goes away, so nobody needs to hold it."""

    def __init__(self, name: str, worker: Worker, url: str) -> None:
        super().__init__(name, worker)
        self.bucket = Bucket(url, name)

    def find(self, version: str | None, *, expected: bool = False) -> StoredVersion:
        settings = self._worker.settings
        deadline = time.monotonic() + (settings.refit_timeout if expected else settings.stall_timeout)
        while not (found := self.bucket.load(version_key(version) if version else LATEST, pb.StoredVersion)):
            if time.monotonic() > deadline:
                raise RefitError(
                    f"{f'version {version}' if version else 'a version'} of {self.name} is not in {self.bucket.url}. "
                    "Set the same MX_REFIT_STORE on the trainer, and call its wait() first."
                )
            time.sleep(POLL_SECONDS)
        ranks = on_each(self.index, found.publish_ids)
        digests = [packing.digest(rank.inventory) for rank in ranks]
        if not self._catalog or self._catalog[0] != digests:
            try:
                slices = [packing.inventory_from_wire(pb.Inventory.FromString(rank.inventory)) for rank in ranks]
            except SourceError as error:
                raise RefitError(plain(f"version {found.version} of {self.name}: {error}")) from None
            self._catalog = digests, Catalog(slices)
        return StoredVersion(self._publication(found), self._catalog[1], [], found.publish_ids, ranks)

    def _publication(self, found: pb.StoredVersion) -> Publication:
        return Publication(self.name, found.version, found.published_ms, found.token)

    def index(self, publish_id: str) -> pb.StoredRank:
        if (index := self.bucket.load(rank_key(publish_id), pb.StoredRank)) is None:
            raise RefitError(f"{rank_key(publish_id)} has gone from {self.bucket.url}. Let objects expire later.")
        return index

    def stored_under(self, version: str) -> Publication | None:
        found = self.bucket.load(version_key(version), pb.StoredVersion)
        return self._publication(found) if found else None

    def has_replaced(self, publication: Publication) -> bool:
        return self.stored_under(publication.version) != publication

    def hold_version(self, *args: object, **kwargs: object) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return contextlib.nullcontext()


def run_for(name: str, worker: Worker) -> Run:
    """As a rollout rank sees it."""
    return StoredRun(name, worker, url) if (url := worker.settings.refit_store) else Run(name, worker)


def store_of_trainer(run: str, worker: Worker) -> str:
    """Where the registry says that the run's trainer uploads to."""
    name, ready = trainer_identity(run).model_name, p2p_pb2.SOURCE_STATUS_READY
    groups = listed(worker.registry, model_name_filter=name, status_filter=ready)
    urls = {ref.topology.get(labels.STORE, "") for refs in groups.values() for ref in refs}
    if len(urls) != 1 or "" in urls:
        raise RefitError(f"the registry lists no trainer of {run} that uploads to one store. Set MX_REFIT_STORE.")
    return urls.pop()
