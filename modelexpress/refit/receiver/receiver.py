"""A rollout rank's side of a run: plan once, then pull and install each version."""

import contextlib
import functools
import logging
import multiprocessing.util
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from modelexpress.errors import RefitError
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box
from modelexpress.parts.slices import Form
from modelexpress.refit.names import Publication
from modelexpress.refit.packing import Cut
from modelexpress.refit.receiver.blocks import Blocks
from modelexpress.refit.receiver.buffer import ReceiveBuffer, fetch, staged
from modelexpress.refit.receiver.deferred import Replay, Trace
from modelexpress.refit.run.catalog import Catalog
from modelexpress.refit.run.run import Run, Version
from modelexpress.refit.staging import StagingMemory
from modelexpress.serve import metrics
from modelexpress.serve.worker import Worker
from modelexpress.text import plain, size_text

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


def reported(publication: Publication, shard_bytes: int, pull: Callable[[], tuple[Counter[str], int]]) -> Pulled:
    """Runs a pull, and gives it its metric, its log line and the version's name in its error."""
    started = time.monotonic()
    try:
        by_source, delta_bytes = pull()
    except RefitError as error:
        raise RefitError(plain(f"cannot pull {publication}: {error}")) from None
    pulled = Pulled(shard_bytes, by_source, delta_bytes, time.monotonic() - started)
    metrics.REFIT_SECONDS["pull"].observe(pulled.seconds)
    relayed = sum(size for source, size in by_source.items() if not source.startswith(("trainer rank", "the ")))
    sizes = map(size_text, (shard_bytes, by_source.total(), delta_bytes, relayed))
    line = 'pulled: run=%s version=%s shard="%s" received="%s" as_deltas="%s" relayed="%s" seconds=%.2f'
    log.info(line, publication.run, publication.version, *sizes, pulled.seconds)
    return pulled


class Receiver:
    """For one thread at a time. Only `tensors` touches the model, so the rest may run while it serves."""

    def __init__(self, run: str, worker: Worker) -> None:
        self.run = Run(run, worker)
        self.planned_for = ""  # The digest of the names and shapes.
        self.held: Publication | None = None
        self.worker, self._memory = worker, StagingMemory(worker.settings.refit_device_bytes)
        self._forms: dict[str, Form] = {}
        self._needs: dict[str, list[Box]] = {}
        self._only_copied: set[str] = set()
        self._nbytes = 0
        self._catalog: Catalog | None = None
        self._buffers: list[ReceiveBuffer] = []
        self._blocks = Blocks()
        self.close = multiprocessing.util.Finalize(None, self._free, exitpriority=1)

    def is_planned(self, version: Version) -> bool:
        return version.catalog.forms_digest == self.planned_for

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
        self._forms, self._needs, self.planned_for = version.catalog.forms, needs, version.catalog.forms_digest
        self._only_copied = trace.only_copied()

    def pull(self, version: Version) -> Pulled:
        if not self.is_planned(version):
            raise RefitError(f"{version.publication} has other tensors than those that were planned for")
        self.held = None
        if version.catalog is not self._catalog:
            self._free()
            self._lay_out(version.catalog)
            self._catalog = version.catalog
        pulled = reported(version.publication, self._nbytes, lambda: self._fetch(version))
        self.held = version.publication
        return pulled

    @contextlib.contextmanager
    def tensors(self) -> Iterator[Tensors]:
        """The pulled version, in the checkpoint's shapes. They can be read until the context ends."""
        if not self.held:
            raise RefitError("no version has been pulled")
        # Other ranks' experts may be nearly all of the names, and passing them through an engine takes long.
        names = [name for name in self._forms if name in self._needs or not _ONE_EXPERT.search(name)]
        replay = Replay(self._forms, self._blocks, names, self._only_copied)
        with contextlib.closing(replay):
            yield replay.tensors

    def are_equal(self, first: str, second: str) -> bool:
        """Whether what we have pulled of two tensors is the same."""
        if (self._forms[first], self._needs[first]) != (self._forms[second], self._needs[second]):
            return False
        replay = Replay(self._forms, self._blocks, ())
        return all(torch.equal(replay.read(first, box), replay.read(second, box)) for box in self._needs[first])

    def _lay_out(self, catalog: Catalog) -> None:
        """Slices are grouped by who else is likely to need them: the same experts, the same slices, or everyone."""
        groups: defaultdict[str, defaultdict[int, list[Cut]]] = defaultdict(lambda: defaultdict(list))
        for name, needed in self._needs.items():
            shape = self._forms[name].shape
            is_whole = needed == [boxes.whole(shape)]
            kind = "experts" if _EXPERTS.search(name) or (len(shape) > 2 and not is_whole) else str(is_whole)
            for rank, cut in catalog.cuts(name, needed):
                groups[kind][rank].append(cut)
        place = functools.partial(staged, self._memory, self.worker)
        self._buffers = [ReceiveBuffer(catalog, dict(cuts), self.worker, place) for cuts in groups.values()]
        self._nbytes = sum(buffer.nbytes for buffer in self._buffers)
        for buffer in self._buffers:
            self.worker.transports.agents.keep(buffer.store)
        self._blocks = Blocks(block for buffer in self._buffers for block in buffer.blocks())

    def _fetch(self, version: Version) -> tuple[Counter[str], int]:
        """The bytes by source, and how many of them were deltas."""
        return fetch(version, self._buffers)

    def _free(self) -> None:
        while self._buffers:
            self._buffers.pop().close()
        self._blocks = Blocks()
        self._catalog = self.held = None
