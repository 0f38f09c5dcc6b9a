"""Pulls whole tensors, a few at a time, for a caller that passes them on to an engine in another process."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

import torch

from modelexpress.model.weights import Weights
from modelexpress.parts import boxes
from modelexpress.refit.packing import Cut
from modelexpress.refit.receiver.blocks import Blocks
from modelexpress.refit.receiver.buffer import ReceiveBuffer, device_of, fetch, side_by_side
from modelexpress.refit.receiver.deferred import Replay
from modelexpress.refit.receiver.receiver import reported
from modelexpress.refit.run.run import Version
from modelexpress.refit.staging import StagingMemory
from modelexpress.serve.worker import Worker


class WholeReceiver:
    """Every pull lands in one block. It is made and registered again only for a pull that is larger than any before."""

    def __init__(self, worker: Worker, memory: StagingMemory) -> None:
        self._worker, self._memory, self._agents = worker, memory, worker.transports.agents
        self._block: Weights | None = None
        self._buffer: ReceiveBuffer | None = None

    @property
    def nbytes(self) -> int:
        return self._block.pieces.nbytes if self._block else 0

    def pull(self, version: Version, names: Sequence[str], device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor is copied out when it is asked for, which must be before the next pull."""
        self._end_pull()
        catalog, cuts = version.catalog, defaultdict[int, list[Cut]](list)
        wanted = {name: boxes.whole(catalog.forms[name].shape) for name in names}
        for rank, cut in (found for name, box in wanted.items() for found in catalog.cuts(name, [box])):
            cuts[rank].append(cut)
        if cuts:  # Tensors with no elements have none.
            place = functools.partial(side_by_side, allocate=self._start_of_block)
            self._buffer = buffer = ReceiveBuffer(catalog, dict(cuts), self._worker, place)
            self._agents.place(buffer.store, inside=cast(Weights, self._block))
            reported(version.publication, buffer.nbytes, lambda: fetch(version, [buffer]))
        replay = Replay(catalog.forms, Blocks(self._buffer.blocks() if self._buffer else ()), ())
        return ((name, replay.read(name, box, device)) for name, box in wanted.items())

    def _start_of_block(self, nbytes: int) -> torch.Tensor:
        if not self._block or nbytes > self.nbytes:
            self.close()
            self._block = Weights({"block": self._memory.buffer(nbytes, device_of(self._worker))}, {})
            self._agents.keep(self._block)
        return self._block.tensors[0][:nbytes]

    def _end_pull(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer:
            buffer.close()

    def close(self) -> None:
        self._end_pull()
        block, self._block = self._block, None
        if block:
            self._agents.release(block)
            block.release()
