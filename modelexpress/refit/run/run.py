"""Finds a run's trainer, and decides whether a version is visible."""

import contextlib
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from modelexpress import p2p_pb2
from modelexpress.errors import RefitError, RegistryError, SourceError
from modelexpress.identity.source import short_digest
from modelexpress.refit.names import Publication, trainer_identity
from modelexpress.refit.run import agreement
from modelexpress.refit.run.catalog import Catalog
from modelexpress.refit.run.trainer_client import TrainerClient
from modelexpress.refit.trainer.history import partners
from modelexpress.registry.client.catalog import endpoint_of, listed
from modelexpress.serve.worker import Worker
from modelexpress.swarm.timing import sync_delay
from modelexpress.text import plain, ranges
from modelexpress.threads import on_each
from modelexpress.wire.refit_pb2 import TrainerStatus

T = TypeVar("T")


@dataclass(frozen=True)
class Version:
    """A version that every rank holds. `clients` and `publish_ids` are indexed by rank."""

    publication: Publication
    catalog: Catalog
    clients: Sequence[TrainerClient]
    publish_ids: Sequence[str]


class Run:
    def __init__(self, name: str, worker: Worker, role: str = "trainer") -> None:
        """`role` is what errors call a rank that is late or missing."""
        self.name, self._worker, self._role = name, worker, role
        self._clients: list[TrainerClient] = []  # Once every rank has answered.
        self._catalog: tuple[list[str], Catalog] | None = None

    def find(self, version: str | None, *, expected: bool = False) -> Version:
        """Waits while the ranks are still publishing it. None is whichever they hold. With `expected`, they need
        not have begun."""
        settings, started = self._worker.settings, time.monotonic()
        advanced_at = started
        while True:
            answers, trouble = self._ask_ranks()
            statuses = [status for _, status in answers]
            wanted = version or next((status.version or status.upcoming for status in statuses), "")
            behind = [status.rank for status in statuses if not wanted or status.version != wanted]
            if not trouble and not behind and len({status.repeat for status in statuses}) == 1:
                return self._version(answers)
            now = time.monotonic()
            if not trouble and (expected or any(wanted and wanted in (s.version, s.upcoming) for s in statuses)):
                advanced_at = now
            if now - advanced_at > settings.stall_timeout or now - started > settings.refit_timeout:
                held = ", ".join(sorted({status.version for status in statuses} - {"", wanted}))
                late = f"{self._role} rank {ranges(behind)} {f'holds {held}' if held else 'has not published it'}"
                uneven = "its ranks have not published it equally often. Publish it under a new name."
                why = trouble or (late if behind else uneven)
                raise RefitError(
                    plain(f"{f'version {wanted}' if wanted else 'a version'} of {self.name} is not available: {why}")
                )
            time.sleep(sync_delay((now - started) / 5))

    def _ask_ranks(self) -> tuple[list[tuple[TrainerClient, TrainerStatus]], str]:
        """The ranks that answer, in order, and why they are not a whole trainer. The registry is asked only when
        the ranks that we know do not answer."""
        with contextlib.suppress(SourceError):
            if known := self._clients:
                return list(zip(known, on_each(TrainerClient.status, known), strict=True)), ""
        self._clients = []
        try:
            name = trainer_identity(self.name).model_name
            found = listed(self._worker.registry, model_name_filter=name, status_filter=p2p_pb2.SOURCE_STATUS_READY)
            refs = [ref for group in found.values() for ref in group]
            reached = on_each(self._reach, refs)
        except RegistryError as error:
            return [], str(error)
        answers = sorted((item for item in reached if not isinstance(item, str)), key=lambda item: item[1].rank)
        ranks, sizes = [status.rank for _, status in answers], {status.world_size for _, status in answers}
        if len(sizes) > 1 or len(set(ranks)) < len(ranks):
            return answers, "two trainers are using this run's name. Give each its own."
        if not refs:
            return [], "the registry lists no trainer of this run"
        if missing := sorted(set(range(max(sizes, default=1))) - set(ranks)):
            why = {ref.worker_rank: item for ref, item in zip(refs, reached, strict=True) if isinstance(item, str)}
            return answers, f"{self._role} rank {ranges(missing)} is missing: {why.get(missing[0], 'it is not listed')}"
        self._clients = [client for client, _ in answers]
        return answers, ""

    def _reach(self, ref: p2p_pb2.SourceInstanceRef) -> tuple[TrainerClient, TrainerStatus] | str:
        endpoint = endpoint_of(self._worker.registry, ref.mx_source_id, ref.worker_id)
        client = TrainerClient(ref.worker_id, endpoint, self._worker.trust)
        try:
            return client, client.status()
        except SourceError as error:
            return str(error)

    def _version(self, answers: list[tuple[TrainerClient, TrainerStatus]]) -> Version:
        first, publish_ids = answers[0][1], [status.publish_id for _, status in answers]
        publication = Publication(self.name, first.version, first.published_ms, short_digest("".join(publish_ids)))
        digests = [status.inventory_digest for _, status in answers]
        try:
            agreement.require_one_publication(answers)
            agreement.require_equal_copies(answers)
            if not self._catalog or self._catalog[0] != digests:
                slices = on_each(lambda answer: answer[0].slices(answer[1].inventory_digest), answers)
                self._catalog = digests, Catalog(slices)
            agreement.require_equal_overlaps(answers, self._catalog[1])
        except (RefitError, SourceError) as error:
            raise RefitError(plain(f"{publication} is not available: {error}")) from None
        return Version(publication, self._catalog[1], [client for client, _ in answers], publish_ids)

    def exchange_statuses(self, own: TrainerStatus) -> list[TrainerStatus]:
        """For a trainer's rank that has just published: tells its partners, and returns what those say."""

        def exchange(client: TrainerClient) -> TrainerStatus | None:
            with contextlib.suppress(SourceError):
                return client.status(own)
            return None

        wanted = partners(own.rank, own.world_size)
        known = [client for rank, client in enumerate(self._clients) if rank in wanted]
        if not known or None in (replies := on_each(exchange, known)):
            self._clients = []
            answers = self._ask_ranks()[0]
            # While an older trainer of this name is still closing, we cannot tell its ranks from ours.
            claims = Counter(status.rank for _, status in answers)
            replies = on_each(exchange, [each for each, s in answers if s.rank in wanted and claims[s.rank] == 1])
        return [reply for reply in replies if reply is not None]

    def leaders_status(self) -> TrainerStatus | None:
        """None if rank 0 does not answer."""
        return leader[1] if (leader := self._leader()) else None

    def has_replaced(self, publication: Publication) -> bool:
        """Whether the trainer has published under that name again."""
        if not (status := self.leaders_status()):
            return False
        is_another = status.version == publication.version and status.published_ms != publication.published_ms
        return is_another or status.upcoming == publication.version

    @contextlib.contextmanager
    def hold_version(self, version: str, reader: str = "a rank", *, is_awaited: bool = True) -> Iterator[None]:
        """Holds back the trainer's next version. A failure reaches the trainer only if it `is_awaited`."""
        with contextlib.ExitStack() as stack:
            reader = f"{reader} on {socket.gethostname()}" if is_awaited else ""
            self._with_leader(lambda leader: stack.enter_context(leader.hold_version(version, reader)))
            yield

    def wait_for_readers(self, version: str, collector: str = "") -> list[str]:
        """Waits until nobody is pulling `version`. Gives a `collector` the failures that it has not had yet."""
        return self._with_leader(lambda leader: leader.wait_for_readers(version, collector))

    def _with_leader(self, call: Callable[[TrainerClient], T]) -> T:
        try:
            if not (leader := self._leader()):
                raise RefitError(plain(f"rank 0 of the trainer of {self.name} cannot be found: {self._ask_ranks()[1]}"))
            return call(leader[0])
        except SourceError as error:
            raise RefitError(f"rank 0 of the trainer of {self.name}: {error}") from None

    def _leader(self) -> tuple[TrainerClient, TrainerStatus] | None:
        for known in self._clients[:1]:
            with contextlib.suppress(SourceError):
                return known, known.status()
        return next((answer for answer in self._ask_ranks()[0] if not answer[1].rank), None)
