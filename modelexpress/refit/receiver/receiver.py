"""A rollout rank's side of a run: plan once, then pull and install each version."""

import contextlib
import logging
import multiprocessing.util
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from modelexpress.errors import RefitError, SourceError
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box
from modelexpress.refit.names import Publication
from modelexpress.refit.packing import Cut
from modelexpress.refit.receiver.buffer import ReceiveBuffer
from modelexpress.refit.receiver.deferred import Replay, Trace
from modelexpress.refit.run.catalog import Catalog, Form
from modelexpress.refit.run.run import Run, Version
from modelexpress.serve import metrics
from modelexpress.serve.worker import Worker
from modelexpress.text import plain, size_text
from modelexpress.threads import on_each
from modelexpress.wire import refit_pb2 as pb

log = logging.getLogger(__name__)

Tensors = list[tuple[str, torch.Tensor]]

_EXPERTS = re.compile(r"\.experts\.")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class Pulled:
    shard_bytes: int
    bytes_by_source: Counter[str]
    delta_bytes: int
    seconds: float


class Receiver:
    """For one thread at a time. Only `tensors` touches the model, so the rest may run while it serves."""

    def __init__(self, run: str, worker: Worker) -> None:
        self.run = Run(run, worker)
        self.held: Publication | None = None
        self._worker = worker
        self._forms: dict[str, Form] = {}
        self._needs: dict[str, list[Box]] = {}
        self._catalog: Catalog | None = None
        self._buffers: list[ReceiveBuffer] = []
        self._blocks: defaultdict[str, list[tuple[Box, torch.Tensor]]] = defaultdict(list)
        self.close = multiprocessing.util.Finalize(None, self._free, exitpriority=1)

    def is_planned(self, version: Version | None = None) -> bool:
        return bool(self._forms) and (version is None or version.catalog.forms == self._forms)

    @contextlib.contextmanager
    def planning(self, version: Version) -> Iterator[Tensors]:
        """The caller loads these stand-ins as it will load the real tensors. What it reads is what we pull."""
        trace = Trace(version.catalog.forms)
        yield trace.tensors
        if not (needs := trace.needs()):
            raise RefitError(
                f"the model reads no tensor of {version.publication}. Publish them under the checkpoint's names."
            )
        self._free()
        self._forms, self._needs = version.catalog.forms, needs

    def pull(self, version: Version) -> Pulled:
        if not self.is_planned(version):
            raise RefitError(f"{version.publication} has other tensors than those that were planned for")
        started, self.held = time.monotonic(), None
        if version.catalog is not self._catalog:
            self._lay_out(version.catalog)
        try:
            answers = self._order(version)
            results = on_each(lambda buffer: buffer.pull(version.publication, answers[buffer]), self._buffers)
        except RefitError as error:
            raise RefitError(plain(f"cannot pull {version.publication}: {error}")) from None
        self.held = version.publication
        by_source = sum((received for received, _ in results), Counter[str]())
        shard_bytes, delta_bytes = sum(buffer.nbytes for buffer in self._buffers), sum(size for _, size in results)
        pulled = Pulled(shard_bytes, by_source, delta_bytes, time.monotonic() - started)
        metrics.REFIT_SECONDS["pull"].observe(pulled.seconds)
        relayed = sum(size for source, size in by_source.items() if not source.startswith("trainer rank"))
        sizes = map(size_text, (shard_bytes, by_source.total(), delta_bytes, relayed))
        line = 'pulled: run=%s version=%s shard="%s" received="%s" as_deltas="%s" relayed="%s" seconds=%.2f'
        log.info(line, self.run.name, version.publication.version, *sizes, pulled.seconds)
        return pulled

    @contextlib.contextmanager
    def tensors(self) -> Iterator[Tensors]:
        """The pulled version, in the checkpoint's shapes. They can be read until the context ends."""
        if not self.held:
            raise RefitError("no version has been pulled")
        # Other ranks' experts may be nearly all of the names, and passing them through an engine takes long.
        replay = Replay(self._forms, self._blocks, lambda name: name in self._needs or not _ONE_EXPERT.search(name))
        with contextlib.closing(replay):
            yield replay.tensors

    def are_equal(self, first: str, second: str) -> bool:
        """Whether what we have pulled of two tensors is the same."""
        if (self._forms[first], self._needs[first]) != (self._forms[second], self._needs[second]):
            return False
        replay = Replay(self._forms, self._blocks, lambda name: False)
        return all(torch.equal(replay.read(first, box), replay.read(second, box)) for box in self._needs[first])

    def forget_plan(self) -> None:
        self._forms, self.held = {}, None

    def _lay_out(self, catalog: Catalog) -> None:
        """Slices are grouped by who else is likely to need them: the same experts, the same slices, or everyone."""
        self._free()
        groups: defaultdict[str, defaultdict[int, list[Cut]]] = defaultdict(lambda: defaultdict(list))
        for name, needed in self._needs.items():
            shape = self._forms[name].shape
            is_whole = needed == [boxes.whole(shape)]
            kind = "experts" if _EXPERTS.search(name) or (len(shape) > 2 and not is_whole) else str(is_whole)
            for rank, cut in catalog.cuts(name, needed):
                groups[kind][rank].append(cut)
        self._buffers = [ReceiveBuffer(catalog, dict(cuts), self._worker) for cuts in groups.values()]
        for buffer in self._buffers:
            for name, box, block in buffer.blocks():
                self._blocks[name].append((box, block))
        self._catalog = catalog

    def _order(self, version: Version) -> dict[ReceiveBuffer, dict[int, pb.OrderResponse.Item]]:
        orders = {buffer: buffer.orders() for buffer in self._buffers}
        answers: dict[ReceiveBuffer, dict[int, pb.OrderResponse.Item]] = {buffer: {} for buffer in orders}

        def order_from(rank: int) -> None:
            buffers: Sequence[ReceiveBuffer] = [buffer for buffer in orders if rank in orders[buffer]]
            try:
                items = version.clients[rank].order(version.publish_ids[rank], [orders[s][rank] for s in buffers])
            except SourceError as error:
                raise RefitError(f"trainer rank {rank}: {error}") from None
            for buffer, item in zip(buffers, items, strict=True):
                answers[buffer][rank] = item

        on_each(order_from, {rank for ranks in orders.values() for rank in ranks})
        return answers

    def _free(self) -> None:
        while self._buffers:
            self._buffers.pop().close()
        self._blocks.clear()
        self._catalog = self.held = None
