"""Decides from the registry's listing what a holder lacks. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from modelexpress.hold.copy import Key
from modelexpress.p2p_pb2 import SourceInstanceRef
from modelexpress.registry import labels


class Want(NamedTuple):
    key: Key
    manifest_id: str
    sources: list[SourceInstanceRef]


def is_replica(ref: SourceInstanceRef) -> bool:
    return labels.HOLDER not in ref.topology


def wants(listed: Iterable[SourceInstanceRef], held: Collection[tuple[Key, str]]) -> list[Want]:
    """`held` has the key and the manifest id of each whole copy.

    A pull combines only sources of one manifest. So a copy is replaced once the replicas all have other manifests,
    as they do after a new storage load or when their caches have grown. Other holders never cause that.
    """
    by_key: defaultdict[Key, defaultdict[str, list[SourceInstanceRef]]] = defaultdict(lambda: defaultdict(list))
    for ref in listed:
        if labels.LAYOUT in ref.topology:  # Without it, the worker is of a release that cannot be copied.
            key = Key.of(ref.mx_source_id, ref.worker_rank, ref.topology)
            by_key[key][ref.topology.get(labels.MANIFEST, "")].append(ref)
    found = []
    for key, manifests in sorted(by_key.items()):
        if any(other != key and other.covers(key) for other, _ in held):
            continue
        ours = {manifest for other, manifest in held if other == key}
        live = {manifest for manifest, refs in manifests.items() if any(map(is_replica, refs))}
        if not ours or (live and not ours & live):
            manifest = max(sorted(manifests), key=lambda manifest: _weight(manifests[manifest]))
            found.append(Want(key, manifest, manifests[manifest]))
    return found


def file_count(notes: Mapping[str, str]) -> int:
    """Zero for anything but a model's small files."""
    return int(labels.number(notes, labels.FILES))


def fullest(listed: Sequence[SourceInstanceRef], held: Mapping[Key, int]) -> list[SourceInstanceRef]:
    """A replica that has read no weight files lacks their headers, so its small files must not replace another's."""
    keys, most = [Key.of(ref.mx_source_id, ref.worker_rank, ref.topology) for ref in listed], dict(held)
    for key, ref in zip(keys, listed, strict=True):
        most[key] = max(most.get(key, 0), file_count(ref.topology))
    return [ref for key, ref in zip(keys, listed, strict=True) if file_count(ref.topology) == most[key]]


def _weight(refs: Sequence[SourceInstanceRef]) -> tuple[int, int]:
    """Every holder chooses alike, so that they relay to each other."""
    return sum(map(is_replica, refs)), len(refs)


class Starts:
    """When a replica of each id last started. That counts as a use, even if it did not read from this holder."""

    def __init__(self) -> None:
        self.last: dict[str, float] = {}
        self._workers: set[str] = set()

    def note(self, listed: Sequence[SourceInstanceRef], now: float) -> set[str]:
        """Returns the ids that have a new worker."""
        replicas = list(filter(is_replica, listed))
        started = {ref.mx_source_id for ref in replicas if ref.worker_id not in self._workers}
        self._workers = {ref.worker_id for ref in replicas}
        self.last = {
            ref.mx_source_id: now if ref.mx_source_id in started else self.last.get(ref.mx_source_id, 0)
            for ref in replicas
        }
        return started
