"""modelexpress sources"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from modelexpress import p2p_pb2 as pb
from modelexpress.errors import RegistryError
from modelexpress.identity.source import SourceIdentity
from modelexpress.identity.topology import expected_ranks
from modelexpress.refit.names import TRAINER_PREFIX, Publication
from modelexpress.registry import labels
from modelexpress.registry.client import catalog
from modelexpress.registry.client.connection import Connection, for_commands
from modelexpress.settings import Settings
from modelexpress.text import plain, ranges, table
from modelexpress.wire import swarm_pb2

_WATCH_SECONDS = 1
_CACHES = (pb.MX_SOURCE_TYPE_TORCH_COMPILE_CACHE, pb.MX_SOURCE_TYPE_TRITON_CACHE)
_CLEAR_SCREEN = "\x1b[H\x1b[2J"

Json = dict[str, Any]


def run(model: str, watch: bool, as_json: bool) -> None:
    registry = for_commands(Settings())
    while True:
        try:
            listing: Json = {"sources": _list_sources(registry, model)}
        except RegistryError as error:
            if not watch:
                raise
            listing = {"error": str(error)}
        if as_json:
            print(json.dumps(listing, indent=None if watch else 2), flush=True)
        else:
            heading = f"{_CLEAR_SCREEN if sys.stdout.isatty() else ''}{time.strftime('%X')}\n" if watch else ""
            print(heading + "\n".join(_lines(listing, registry)), flush=True)
        if not watch:
            return
        time.sleep(_WATCH_SECONDS)


def _list_sources(registry: Connection, model: str) -> list[Json]:
    found = []
    for source_id, refs in catalog.listed(registry, status_filter=pb.SOURCE_STATUS_READY).items():
        if model.lower() in refs[0].model_name.lower() and (identity := catalog.identity_of(registry, refs[0])):
            pulls = registry.call_swarm("ListPulls", swarm_pb2.ListPullsRequest(mx_source_id=source_id))
            found.append(_describe(source_id, identity, refs, pulls.pulls if pulls else ()))
    return sorted(found, key=lambda source: (source["model_name"], source["mx_source_id"]))


def _describe(
    source_id: str,
    identity: SourceIdentity,
    refs: Sequence[pb.SourceInstanceRef],
    pulls: Iterable[swarm_pb2.ListPullsResponse.Pull],
) -> Json:
    shards: defaultdict[int, Json] = defaultdict(lambda: {"workers": [], "readers": []})
    for ref in sorted(refs, key=lambda ref: ref.worker_id):
        origin, reason = (ref.topology.get(label, "") for label in (labels.ORIGIN, labels.REASON))
        shards[ref.worker_rank]["workers"].append({"worker_id": ref.worker_id, "origin": origin, "reason": reason})
    for pull in sorted(pulls, key=lambda pull: pull.worker_id):
        reader = {"worker_id": pull.worker_id, "progress": round(pull.progress, 3), "upstreams": sorted(pull.upstreams)}
        shards[pull.rank]["readers"].append(reader)
    ranks = [0] if identity.mx_source_type in _CACHES else expected_ranks(identity)
    copies = {rank: len(shards[rank]["workers"]) if rank in shards else 0 for rank in ranks}
    return {
        "mx_source_id": source_id,
        "model_name": identity.model_name,
        "replicas": min(copies.values(), default=0),
        "missing_ranks": [rank for rank, count in copies.items() if not count],
        "shards": [{"rank": rank, **shard} for rank, shard in sorted(shards.items())],
        "identity": identity.to_dict(),
    }


def _lines(listing: Json, registry: Connection) -> Iterable[str]:
    if not listing.get("sources"):
        yield plain(listing.get("error", f"the registry at {registry.address} lists no such source"))
    for source in listing.get("sources", ()):
        sizes = (source["identity"][f"{kind}_parallel_size"] for kind in ("tensor", "pipeline", "expert"))
        layout = "tp {}, pp {}, ep {}".format(*sizes)
        title = f"{source['model_name']}  {source['mx_source_id']}"
        if source["identity"]["mx_source_type"] in _CACHES:
            yield plain(
                f"{title}  compile caches on {sum(len(shard['workers']) for shard in source['shards'])} host(s)"
            )
            yield ""
            continue
        if source["model_name"].startswith(TRAINER_PREFIX):
            layout = f"{source['identity']['tensor_parallel_size']} rank(s)"
        version = f"  {publication}" if (publication := Publication.of(source["identity"]["revision"])) else ""
        yield plain(f"{title}  {layout}  {source['replicas']} whole replica(s){version}")
        rows: list[Sequence[object]] = [("rank", "copies", "from storage", "readers", "")]
        reasons: defaultdict[str, list[str]] = defaultdict(list)
        for shard in source["shards"]:
            from_storage = [worker for worker in shard["workers"] if worker["origin"] == "storage"]
            for worker in from_storage:
                reasons[worker["reason"]].append(worker["worker_id"])
            progress = _some([f"{reader['progress']:.0%}" for reader in shard["readers"]], 10)
            rows.append((shard["rank"], len(shard["workers"]), len(from_storage), len(shard["readers"]), progress))
        yield from (f"  {line}" for line in table(rows))
        if source["missing_ranks"]:
            yield f"  no source for rank {ranges(source['missing_ranks'])}"
        for reason, workers in reasons.items():
            yield plain(f"  {_some(workers, 3)} read storage: {reason}")
        yield ""


def _some(items: list[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
