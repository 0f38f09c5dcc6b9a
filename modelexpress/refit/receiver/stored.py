"""A receiver that reads versions from an object store."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np
import torch
import xxhash

from modelexpress.errors import RefitError
from modelexpress.model.memory import host_buffer
from modelexpress.refit import delta, packing
from modelexpress.refit.receiver.blocks import Blocks
from modelexpress.refit.receiver.receiver import Receiver
from modelexpress.refit.run.bucket import rank_key
from modelexpress.refit.run.catalog import Catalog
from modelexpress.refit.run.run import Version
from modelexpress.refit.run.stored import StoredRun, StoredVersion
from modelexpress.serve.worker import Worker
from modelexpress.wire import refit_pb2 as pb

_READS_AT_ONCE, _LONGEST_CHAIN = 8, 64

_Block = pb.StoredRank.Block
_Read = tuple[int, str, list[tuple[int, _Block]]]  # A rank, a publish id, and neighbouring blocks with their numbers.


def receiver_for(run: str, worker: Worker, store: str = "") -> Receiver:
    store = store or worker.settings.refit_store
    return StoredReceiver(run, worker, store) if store else Receiver(run, worker)


class StoredReceiver(Receiver):
    """It keeps each block whole of which it needs a part, since deltas and digests cover whole blocks."""

    run: StoredRun

    def __init__(self, run: str, worker: Worker, store: str) -> None:
        super().__init__(run, worker)
        self.run = StoredRun(run, worker, store)
        self._bytes: defaultdict[int, dict[int, torch.Tensor]] = defaultdict(dict)  # By rank, and then by block.
        self._digests: dict[tuple[int, int], bytes] = {}

    def _lay_out(self, catalog: Catalog) -> None:
        needed = sorted(
            {(rank, n) for name, boxes in self._needs.items() for rank, (n, _) in catalog.cuts(name, boxes)}
        )
        slices = [catalog.slices[rank][number] for rank, number in needed]
        sizes = [packing.bundle_bytes([owned], [(0, owned.box)]) for owned in slices]
        self._nbytes, views = sum(sizes), []
        for (rank, number), owned, block in zip(needed, slices, host_buffer(sum(sizes)).split(sizes), strict=True):
            self._bytes[rank][number] = block
            views.append((owned.name, owned.box, next(packing.views(block, [owned], [(0, owned.box)]))))
        self._blocks = Blocks(views)

    def _fetch(self, version: Version) -> tuple[Counter[str], int]:
        ranks = cast(StoredVersion, version).ranks
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            chains = list(pool.map(lambda r: self._chain(r, version.publish_ids[r], ranks[r]), self._bytes))
            # Each step needs the one before it, and the reads of one step are independent.
            steps = [list(itertools.chain(*step)) for step in itertools.zip_longest(*chains, fillvalue=[])]
            for reads in reversed(steps):
                list(pool.map(self._apply, reads))
            blocks = [(rank, number) for rank, numbers in self._bytes.items() for number in numbers]
            list(pool.map(lambda at: self._check(at[0], at[1], ranks[at[0]].blocks[at[1]].digest), blocks))
        read = [block for reads in steps for _, _, blocks in reads for _, block in blocks]
        as_deltas = sum(block.bytes for block in read if block.form == _Block.DELTA)
        return Counter({"the trainer's store": sum(block.bytes for block in read)}), as_deltas

    def _chain(self, rank: int, publish_id: str, index: pb.StoredRank) -> list[list[_Read]]:
        """Newest first, back to where each block is whole, or is as we hold it."""
        steps, lacking = [], list(self._bytes[rank])
        for _ in range(_LONGEST_CHAIN):
            lacking = [number for number in lacking if self._digests.get((rank, number)) != index.blocks[number].digest]
            blocks = [(number, index.blocks[number]) for number in lacking]
            steps.append([(rank, publish_id, run) for run in _neighbours(blocks)])
            if not (lacking := [number for number, block in blocks if block.form != _Block.WHOLE]):
                return steps
            publish_id, index = index.base, self.run.index(index.base)
        raise RefitError(f"trainer rank {rank} has over {_LONGEST_CHAIN} deltas in a row")

    def _apply(self, read: _Read) -> None:
        rank, publish_id, blocks = read
        first, last = blocks[0][1], blocks[-1][1]
        content = self.run.bucket.read(rank_key(publish_id, first.object), first.offset, last.offset + last.bytes)
        for number, block in blocks:
            self._digests.pop((rank, number), None)
            stored = np.frombuffer(content[block.offset - first.offset :][: block.bytes], np.uint8)
            if block.form == _Block.DELTA:
                delta.apply(torch.from_numpy(stored.copy()), self._bytes[rank][number])
            elif len(stored) == len(self._bytes[rank][number]):
                self._bytes[rank][number].numpy()[:] = stored

    def _check(self, rank: int, number: int, digest: bytes) -> None:
        if self._digests.get((rank, number)) != digest:
            if xxhash.xxh3_128_digest(self._bytes[rank][number].numpy().data) != digest:
                raise RefitError(f"a block of trainer rank {rank} is damaged in the store. Publish it without a base.")
            self._digests[rank, number] = digest

    def _free(self) -> None:
        super()._free()
        self._bytes.clear()
        self._digests.clear()


def _neighbours(blocks: list[tuple[int, _Block]]) -> Iterator[list[tuple[int, _Block]]]:
    """Runs that one request can read."""
    run: list[tuple[int, _Block]] = []
    for number, block in blocks:
        if not block.bytes:
            continue
        if run and (run[-1][1].object, run[-1][1].offset + run[-1][1].bytes) != (block.object, block.offset):
            yield run
            run = []
        run.append((number, block))
    if run:
        yield run
