"""modelexpress sources"""

import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from modelexpress import p2p_pb2 as pb
from modelexpress.cli.fleet.families import describe_families, family_lines
from modelexpress.cli.fleet.listing import ARCHIVES, Json, describe_fleet
from modelexpress.errors import OutageError, RegistryError
from modelexpress.refit.names import TRAINER_PREFIX, Publication
from modelexpress.registry.client.connection import Connection, for_commands
from modelexpress.settings import Settings
from modelexpress.text import duration_text, plain, ranges, size_text, table

_WATCH_SECONDS = 1
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def run(model: str, watch: bool, as_json: bool) -> None:
    registry = for_commands(Settings())
    while True:
        try:
            listing: Json = {"sources": describe_fleet(registry, model)}
        except RegistryError as error:
            if not watch:
                raise
            listing = {"error": str(error)}
        if watch and not as_json:
            print(f"{_CLEAR_SCREEN if sys.stdout.isatty() else ''}{time.strftime('%X')}")
        _print(listing, registry, as_json, indent=not watch)
        if not watch:
            return
        time.sleep(_WATCH_SECONDS)


def wait(model: str, replicas: int, timeout: float, as_json: bool) -> None:
    """Returns once each model that matches has that many whole replicas, and raises if the time runs out."""
    registry, deadline, said = for_commands(Settings()), time.monotonic() + timeout, ""
    while True:
        try:
            sources = _meant(describe_fleet(registry, model.rstrip("/")), model)
            lack = _lack(sources, replicas)
        except OutageError as error:
            lack = str(error)
        if not lack:
            return _print({"sources": sources}, registry, as_json, indent=True)
        if time.monotonic() >= deadline:
            raise RegistryError(f"gave up after --timeout {timeout:g} s: {lack}")
        if lack != said:
            print(f"waiting: {plain(said := lack)}", file=sys.stderr, flush=True)
        time.sleep(min(_WATCH_SECONDS, timeout))


def _meant(sources: list[Json], model: str) -> list[Json]:
    """`org/model-base` must not stand in for `org/model`, nor hold it up."""
    name = f"/{model.strip('/')}".lower()
    named = [source for source in sources if f"/{source['model_name'].rstrip('/')}".lower().endswith(name)]
    return named if named or "/" in model.strip("/") else sources


def _lack(sources: Sequence[Json], replicas: int) -> str:
    """In a rollout the old version is still served under the model's name, so only the newest id counts."""
    newest: dict[tuple[str, str], Json] = {}
    for source in sorted(sources, key=_age, reverse=True):
        identity = source["identity"] or {"mx_source_type": pb.MX_SOURCE_TYPE_WEIGHTS, "extra_parameters": {}}
        if identity["mx_source_type"] not in ARCHIVES and not source["model_name"].startswith(TRAINER_PREFIX):
            newest[source["model_name"], identity["extra_parameters"].get("role", "")] = source
    lacking = [
        f"{source['model_name']} ({source['mx_source_id']}) has {source['replicas']} of {replicas} whole replica(s)"
        for source in newest.values()
        if source["replicas"] < replicas
    ]
    return "; ".join(lacking) if newest else "the registry lists no such model"


def _age(source: Json) -> float:
    """Of its oldest worker or load. A worker that does not say is of an earlier release, and so is old.

    An id that only holders have is old too, whenever they started.
    """
    ages = [w["age_seconds"] for shard in source["shards"] for w in shard["workers"] if not w["is_holder"]]
    ages += [load["seconds"] for load in source["loads"]]
    return max((float("inf") if age is None else age for age in ages), default=float("inf"))


def _print(listing: Json, registry: Connection, as_json: bool, *, indent: bool) -> None:
    if "sources" in listing:
        listing["families"] = describe_families(listing["sources"])
    if as_json:
        # Indenting takes Python seconds for a large fleet, and only a person needs it.
        print(json.dumps(listing, indent=2 if indent and sys.stdout.isatty() else None), flush=True)
    elif listing.get("sources"):
        lines = [line for source in listing["sources"] for line in (*_lines(source), "")]
        print("\n".join([*lines, *family_lines(listing["families"])]), flush=True)
    else:
        print(plain(listing.get("error", f"the registry at {registry.address} lists no such source")), flush=True)


def _lines(source: Json) -> Iterable[str]:
    yield plain(f"{source['model_name']}  {source['mx_source_id']}  {_heading(source)}")
    rows: list[Sequence[object]] = [("rank", "worker", "address", "version", "age", "state")]
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    for shard in source["shards"]:
        for worker in shard["workers"]:
            age = "" if worker["age_seconds"] is None else duration_text(worker["age_seconds"])
            rows.append((shard["rank"], worker["worker_id"], worker["address"], worker["version"], age, _state(worker)))
            if worker["origin"] == "storage":
                reasons[worker["reason"]].append(worker["worker_id"])
    for load in source["loads"]:
        age = duration_text(load["seconds"])
        rows.append((load["rank"], load["replica"], load["address"], load["version"], age, load["text"]))
    yield from (f"  {line}" for line in table(rows))
    if source["missing_ranks"]:
        yield f"  no source for rank {ranges(source['missing_ranks'])}"
    for reason, workers in reasons.items():
        yield plain(f"  {_some(workers)} read storage: {reason}")


def _heading(source: Json) -> str:
    identity = source["identity"]
    states = Counter(state for _, state in {(load["replica"], load["state"]) for load in source["loads"]})
    words = {"storage": "reading storage", "pulling": "pulling", "waiting": "waiting"}
    loading = "".join(f", {states[state]} {word}" for state, word in words.items() if states[state])
    if not identity:
        return f"cold start{loading}"
    if archive := ARCHIVES.get(identity["mx_source_type"]):
        return f"{archive} on {sum(len(shard['workers']) for shard in source['shards'])} host(s)"
    sizes = (identity[f"{kind}_parallel_size"] for kind in ("tensor", "pipeline", "expert"))
    layout = "tp {}, pp {}, ep {}".format(*sizes)
    if source["model_name"].startswith(TRAINER_PREFIX):
        layout = f"{identity['tensor_parallel_size']} rank(s)"
    held = f", {source['holders']} holder(s)" if source["holders"] else ""
    version = f"  {publication}" if (publication := Publication.of(identity["revision"])) else ""
    return f"{layout}  {source['replicas']} whole replica(s){held}{loading}{version}"


def _state(worker: Json) -> str:
    if worker["is_holder"]:
        return "held"
    sources = _some([f"{name} ({size_text(nbytes)})" for name, nbytes in worker["bytes_by_source"].items()])
    origin = f", from {sources or worker['origin']}" if worker["origin"] else ""
    return f"serving{origin}" + (f" in {duration_text(worker['load_seconds'])}" if worker["load_seconds"] else "")


def _some(items: list[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
