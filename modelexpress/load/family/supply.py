"""Keeps track of who holds which parts, and pulls from them while sources fail and experts move."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from modelexpress.errors import NoSourceError, OutageError
from modelexpress.load.family.members import Members
from modelexpress.load.outcomes import Wanted
from modelexpress.load.status import Status
from modelexpress.parts.cover import Supplier
from modelexpress.parts.description import Described
from modelexpress.pieces.manifest import Manifest
from modelexpress.pieces.overlap import Overlap, as_set
from modelexpress.pieces.store import PieceStore
from modelexpress.pull.loop import Pull
from modelexpress.pull.peer_client import PeerClient
from modelexpress.pull.progress import Receipts
from modelexpress.serve.share import Shard, Share

# Between two looks at sources whose experts are moving.
_PAUSE_SECONDS = 0.1
# The ranks of a replica move an expert within one step of each other.
_QUIET_SECONDS = 1

# The digests of a store's pieces and who holds which. None if some digest is not known yet.
Sources = tuple[Manifest, Mapping[Supplier, Overlap]] | None


class Supply:
    def __init__(self, members: Members, wanted: Wanted, status: Status) -> None:
        self.suppliers: list[Supplier] = []
        self.seconds = 0.0
        self._members, self._wanted, self._status = members, wanted, status
        self._patience = wanted.worker.settings.stall_timeout

    def ask(self, is_enough: Callable[[list[Supplier]], bool]) -> list[Supplier]:
        self._wanted.worker.require_open()
        try:
            self.suppliers = self._members.suppliers(is_enough)
        except OutageError:  # Those that we know of may still serve.
            self.suppliers = self._members.ask_again(self.suppliers)
        return self.suppliers

    def lacking(self, parts: Mapping[int, Described]) -> list[int]:
        """Those that nobody holds. An expert that is on its way between two ranks is waited for."""
        seen: set[bytes] = set()

        def unseen(suppliers: Sequence[Supplier]) -> list[int]:
            seen.update(signature for supplier in suppliers for signature in supplier.signatures if signature)
            return [index for index, part in parts.items() if part.signature not in seen]

        started = changed_at = time.monotonic()
        versions = 0
        while lacking := unseen(self.ask(lambda suppliers: not unseen(suppliers))):
            moving = [supplier for supplier in self.suppliers if supplier.listed.version > 1]
            in_place = {(part.layer, part.expert) for supplier in moving for part in supplier.parts if part.signature}
            absent = any(
                parts[n].expert is not None and (parts[n].layer, parts[n].expert) not in in_place for n in lacking
            )
            if versions != (versions := sum(supplier.listed.version for supplier in moving)):
                changed_at = time.monotonic()
            if not (
                moving and absent and time.monotonic() < min(changed_at + _QUIET_SECONDS, started + self._patience)
            ):
                break
            time.sleep(_PAUSE_SECONDS)
        return lacking

    def fill(
        self,
        store: PieceStore,
        sources: Callable[[Sequence[Supplier]], Sources],
        receipts: Receipts,
        hints: Mapping[str, str] | None,
    ) -> tuple[Manifest, Share | None]:
        """Pulls until the store is full, and asks anew who holds what whenever a pull ends short.

        A store with `hints` is the shard itself, which is relayed.
        """

        def is_enough(suppliers: Sequence[Supplier]) -> bool:
            held, found = as_set(np.array(list(receipts), np.int64)), sources(suppliers)
            for overlap in found[1].values() if found else ():
                held |= overlap.pieces
            return held.bit_count() == len(store.pieces)

        wanted, members, advanced_at = self._wanted, self._members, time.monotonic()
        while True:
            before, failures = (len(receipts), len(members.failures)), dict(members.failures)
            if found := sources(self.suppliers):
                manifest, overlaps = found
                trust = wanted.worker.trust
                clients = [
                    PeerClient(supplier.worker_id, supplier.endpoint, trust, at) for supplier, at in overlaps.items()
                ]
                shard = Shard(wanted.identity, wanted.rank, store, manifest, hints or {})
                self._status.pulling(
                    pull := Pull(shard, clients, receipts, failures, wanted.worker, alone=hints is None)
                )
                is_complete, relay = pull.run()
                self.seconds += pull.transfer_seconds
                if is_complete:
                    return manifest, relay
            # A source whose experts can move may have failed only because they did, and is asked again.
            moving = {supplier.worker_id for supplier in self.suppliers if supplier.listed.can_move}
            members.failures |= {name: why for name, why in failures.items() if name not in moving}
            if (len(receipts), len(members.failures)) != before:
                advanced_at = time.monotonic()
            elif moving and time.monotonic() - advanced_at < self._patience:
                time.sleep(_PAUSE_SECONDS)
            else:
                raise self.failure("the other layouts stopped sending", failures)
            self.ask(is_enough)

    def failure(self, why: str, failures: Mapping[str, str] | None = None, kind: str = "") -> NoSourceError:
        failed = [f"source {name}: {failure}" for name, failure in (failures or self._members.failures).items()]
        return NoSourceError("; ".join([why, *failed[:2]]), kind=kind)
