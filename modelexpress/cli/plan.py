"""modelexpress plan"""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from modelexpress.planning.launchers import plan
from modelexpress.planning.layout import Plan
from modelexpress.text import plain, ranges, size_text, table


def run(launcher: str, arguments: Sequence[str], as_json: bool) -> None:
    # After the `--` of a pasted command, the parser leaves --json to us.
    result = plan(launcher, [word for word in arguments if word != "--json"])
    if as_json or "--json" in arguments:
        print(json.dumps(_document(result), indent=2))
    else:
        print("\n\n".join("\n".join(_lines(group)) for group in result.groups or [result]))


def _document(result: Plan) -> dict[str, object]:
    groups = list(map(_document, result.groups))
    return {**asdict(result), "interchangeable": result.interchangeable, "groups": groups}


def _lines(result: Plan) -> Iterator[str]:
    total = sum(rank.bytes or 0 for rank in result.ranks)
    summary = {
        "group": result.name,
        "sizes": f"tp {result.tp}, pp {result.pp}, dp {result.dp}, pcp {result.pcp}, ep {result.ep}",
        "engine": result.engine,
        "model": result.model,
        "bytes": f"{size_text(total)} a replica, {result.bytes_basis}" if total else result.bytes_basis,
        "replicas": result.replicas,
        "flags": shlex.join(result.flags),
        "suggested": shlex.join(result.suggested_flags),
        "environment": _assignments(result.environment),
        "interchangeable": "; ".join(" = ".join(map(str, ranks)) for ranks in result.interchangeable) or "no two ranks",
    }
    yield from table([(name, value) for name, value in summary.items() if value])
    yield ""
    columns = {
        "rank": list(map(str, range(len(result.ranks)))),
        "worker_rank": [str(rank.worker_rank) for rank in result.ranks],
        "shard": [rank.shard for rank in result.ranks],
        "experts": ["" if rank.experts is None else ranges(rank.experts) for rank in result.ranks],
        "bytes": ["" if rank.bytes is None else size_text(rank.bytes) for rank in result.ranks],
        "environment": [_assignments(rank.environment) for rank in result.ranks],
    }
    yield from table(list(zip(*([name, *cells] for name, cells in columns.items() if any(cells)), strict=True)))
    if result.notes:
        yield ""
    yield from (f"note: {plain(note)}" for note in result.notes)


def _assignments(environment: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in environment.items())
