"""Writes a trainer rank's part of each version to an object store, while the training goes on."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait

import torch
import xxhash

from modelexpress.errors import RefitError
from modelexpress.refit import delta, packing
from modelexpress.refit.names import Publication
from modelexpress.refit.run.bucket import LATEST, rank_key, version_key
from modelexpress.refit.run.run import Run, Version
from modelexpress.refit.run.stored import POLL_SECONDS, StoredRun
from modelexpress.refit.slices import OwnedSlice
from modelexpress.serve.worker import Worker
from modelexpress.threads import DaemonExecutor
from modelexpress.wire import refit_pb2 as pb

log = logging.getLogger(__name__)

# A reader takes whole blocks, so that it can check them.
_BLOCK_BYTES, _OBJECT_BYTES, _OBJECTS_AT_ONCE = 8 << 20, 64 << 20, 8
# A reader that holds nothing needs the last whole version, and every delta since.
_MOST_DELTAS = 20

_Block = pb.StoredRank.Block


class Uploads:
    def __init__(self, run: str, worker: Worker) -> None:
        self._run, self._stored = Run(run, worker), StoredRun(run, worker, worker.settings.refit_store)
        self._timeout = worker.settings.refit_timeout
        self._job: Future[None] | None = None
        self._last, self._deltas = pb.TrainerStatus(), 0
        self._blocks: dict[OwnedSlice, torch.Tensor] = {}  # The bytes of the last version.

    def begin(self, status: pb.TrainerStatus, copies: Mapping[OwnedSlice, torch.Tensor], base: str) -> None:
        """The copies must stay as they are until `finish` returns."""
        # The ranks are compared now, since one whose upload is quick may go on to the next version before ours ends.
        whole = None
        if not status.rank:
            hold = contextlib.ExitStack()
            with contextlib.suppress(RefitError):  # The search then fails for the same cause.
                hold.enter_context(self._run.hold_version(status.version, is_awaited=False))
            whole = DaemonExecutor().submit(self._find, status.version, hold)
        self._job = DaemonExecutor().submit(self._upload, status, copies, base, whole)

    def _find(self, version: str, hold: contextlib.ExitStack) -> Version:
        with hold:
            return self._run.find(version, expected=True)

    def finish(self) -> None:
        if self._job and (error := self._job.exception()):
            log.warning("a version has not reached the store: %s", error)
        self._job = None

    def wait_for(self, publication: Publication) -> None:
        if self._job:
            self._job.result()
        for _ in self._until(f"{publication} has not reached the store. See the logs of the other ranks"):
            if self._stored.stored_under(publication.version) == publication:
                return

    def _until(self, failure: str) -> Iterator[None]:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            yield
            time.sleep(POLL_SECONDS)
        raise RefitError(f"after MX_TRANSFER_TIMEOUT={self._timeout:g} s, {failure}.")

    def _upload(
        self,
        status: pb.TrainerStatus,
        copies: Mapping[OwnedSlice, torch.Tensor],
        base: str,
        whole: Future[Version] | None,
    ) -> None:
        last, self._last = self._last, pb.TrainerStatus()
        is_delta = self._blocks and (base, status.inventory_digest) == (last.version, last.inventory_digest)
        self._deltas = self._deltas + 1 if is_delta and self._deltas < _MOST_DELTAS else 0
        try:
            index = self._write_blocks(status.publish_id, copies, keeps=bool(base))
        finally:
            wait([whole] if whole else [])
        index.base = last.publish_id if self._deltas else ""
        self._stored.bucket.save(rank_key(status.publish_id), index)
        self._last = status
        if whole:
            self._complete(whole.result())

    def _write_blocks(
        self, publish_id: str, copies: Mapping[OwnedSlice, torch.Tensor], *, keeps: bool
    ) -> pb.StoredRank:
        """A trainer that has named a base is likely to do so again, so it `keeps` the blocks for the next delta."""
        before, self._blocks = self._blocks if self._deltas else {}, {}
        index, content, writes = pb.StoredRank(), bytearray(), list[Future[None]]()

        def write() -> None:
            writes.append(
                DaemonExecutor().submit(self._stored.bucket.write, rank_key(publish_id, len(writes)), bytes(content))
            )
            content.clear()
            if len(writes) >= _OBJECTS_AT_ONCE:
                writes[-_OBJECTS_AT_ONCE].result()

        for owned, tensor in _blocks_of(copies):
            block = _bytes_of(owned, tensor)
            if keeps:
                self._blocks[owned] = block
            digest = xxhash.xxh3_128_digest(block.numpy().data)
            form, stored = _smallest(before.pop(owned, None), block)
            index.blocks.add(digest=digest, form=form, object=len(writes), offset=len(content), bytes=len(stored))
            content += stored.numpy().data
            if len(content) >= _OBJECT_BYTES:
                write()
        if content:
            write()
        for job in writes:
            job.result()
        index.inventory = packing.inventory_to_wire(owned for owned, _ in _blocks_of(copies)).SerializeToString()
        return index

    def _complete(self, version: Version) -> None:
        """Readers go by this object alone, so they never combine the ranks of two publications."""
        bucket, publication = self._stored.bucket, version.publication
        for rank, publish_id in enumerate(version.publish_ids):
            for _ in self._until(f"trainer rank {rank} has not uploaded {publication}"):
                if bucket.load(rank_key(publish_id), pb.StoredRank) is not None:
                    break
        stored = pb.StoredVersion(
            version=publication.version,
            published_ms=publication.published_ms,
            token=publication.token,
            publish_ids=version.publish_ids,
        )
        for key in (LATEST, version_key(publication.version)):
            bucket.save(key, stored)


def _blocks_of(copies: Mapping[OwnedSlice, torch.Tensor]) -> Iterator[tuple[OwnedSlice, torch.Tensor]]:
    for owned, tensor in copies.items():
        if tensor.nbytes <= _BLOCK_BYTES or not tensor.ndim:
            yield owned, tensor
            continue
        rows = max(len(tensor) * _BLOCK_BYTES // tensor.nbytes, 1)
        for part in (slice(start, start + rows) for start in range(0, len(tensor), rows)):
            yield owned._replace(box=(owned.box[0][part], *owned.box[1:])), tensor[part]


def _bytes_of(owned: OwnedSlice, tensor: torch.Tensor) -> torch.Tensor:
    """As a bundle of this one slice."""
    cuts = [(0, owned.box)]
    block = torch.zeros(packing.bundle_bytes([owned], cuts), dtype=torch.uint8, device="cpu")
    if tensor.numel():
        next(packing.views(block, [owned], cuts)).copy_(tensor)
    return block


def _smallest(old: torch.Tensor | None, new: torch.Tensor) -> tuple[_Block.Form.ValueType, torch.Tensor]:
    if old is not None and torch.equal(old, new):
        return _Block.UNCHANGED, new[:0]
    changes = None if old is None else delta.encode(old, new)
    return (_Block.WHOLE, new) if changes is None else (_Block.DELTA, changes)
