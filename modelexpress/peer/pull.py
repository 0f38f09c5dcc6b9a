"""The pull loop: fills weights from sources and verifies every piece."""

import logging
import time
from collections import Counter, deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from modelexpress.errors import LoadError, SourceError
from modelexpress.peer.find import all_failed
from modelexpress.peer.source import Source
from modelexpress.peer.threads import DaemonExecutor
from modelexpress.settings import Settings
from modelexpress.transport.choice import connect
from modelexpress.transport.contract import Link
from modelexpress.weights.manifest import Manifest
from modelexpress.weights.weights import Weights
from modelexpress.wire import peer_pb2

log = logging.getLogger(__name__)

_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class Pulled:
    manifest: Manifest
    bytes_by_source: dict[str, int]
    transport: str
    seconds: float

    def summary(self) -> peer_pb2.Summary:
        nbytes = sum(self.bytes_by_source.values())
        return peer_pb2.Summary(origin="peer", transport=self.transport, bytes=nbytes, seconds=self.seconds)


def pull(sources: list[Source], weights: Weights, settings: Settings) -> Pulled:
    """On failure the weights hold a mixture, but nothing more can land in them."""
    started = time.monotonic()
    weights.synchronize()
    failures: list[str] = []
    for manifest in {source.manifest.id: source.manifest for source in sources}.values():
        attempt = _Attempt(weights, manifest, settings, started + settings.transfer_timeout)
        for source in (source for source in sources if source.manifest.id == manifest.id):
            try:
                attempt.finish_from(source)
            except SourceError as error:
                failures.append(f"{source}: {error}")
                log.debug("%s", failures[-1])
                continue
            for write in weights.scalar_writes(manifest):
                write()
            return attempt.result(time.monotonic() - started)
    raise all_failed(failures)


class _Attempt:
    """Gathers the pieces of one manifest. What one source delivered is kept when the next takes over."""

    def __init__(self, weights: Weights, manifest: Manifest, settings: Settings, deadline: float) -> None:
        self._weights, self._manifest, self._settings, self._deadline = weights, manifest, settings, deadline
        self._verified: dict[int, tuple[str, str]] = {}

    def result(self, seconds: float) -> Pulled:
        by_source: Counter[str] = Counter()
        for piece, (worker_id, _) in self._verified.items():
            by_source[worker_id] += self._weights.pieces.size[piece]
        transports = sorted({transport for _, transport in self._verified.values()})
        return Pulled(self._manifest, dict(by_source), "+".join(transports), seconds)

    def finish_from(self, source: Source, avoid_nixl: bool = False) -> None:
        link = None
        try:
            with source.lease() as (grant, ended):
                link = connect(self._weights, source.address.host, grant, self._settings, avoid_nixl=avoid_nixl)
                with closing(link):
                    self._read_missing(source, link, ended)
        except SourceError as error:
            if link is None or link.transport != "nixl" or self._settings.transport != "auto":
                raise
            log.debug("trying %s over TCP: %s", source, error)
            self.finish_from(source, avoid_nixl=True)

    def _read_missing(self, source: Source, link: Link, ended: Future[str]) -> None:
        missing = [piece for piece in range(len(self._weights.pieces)) if piece not in self._verified]
        step = max(_BATCH_BYTES // self._weights.pieces.piece_size, 1)
        batches = deque(missing[at : at + step] for at in range(0, len(missing), step))
        lanes = [DaemonExecutor().submit(self._run_lane, source, link, lane, batches) for lane in range(link.lanes)]
        try:
            running: set[Future[Any]] = set(lanes)
            while running:
                done, _ = wait({ended, *running}, self._deadline - time.monotonic(), FIRST_COMPLETED)
                if not done:
                    raise LoadError(
                        f"the pull took more than MX_TRANSFER_TIMEOUT={self._settings.transfer_timeout:g} s"
                    )
                if ended in done:
                    raise SourceError(ended.result())
                for lane in done:
                    lane.result()
                running -= done
        finally:
            link.abort()
            wait(lanes)

    def _run_lane(self, source: Source, link: Link, lane: int, batches: deque[list[int]]) -> None:
        access = self._weights.access(staged=link.staged)
        while True:
            try:
                batch = batches.popleft()
            except IndexError:
                return
            for piece in link.read(lane, batch, access):
                if access(piece).digest(piece) != self._manifest[piece]:
                    raise SourceError(f"piece {piece} failed its digest check, in {self._weights.names_in(piece)}")
                self._verified[piece] = source.worker_id, link.transport
