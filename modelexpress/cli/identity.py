"""modelexpress identity"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence

from modelexpress.errors import SettingsError
from modelexpress.identity.family import family_of
from modelexpress.identity.source import SourceIdentity
from modelexpress.identity.topology import Topology
from modelexpress.settings import Settings


def resolve(model: str, flags: Sequence[str]) -> tuple[SourceIdentity, Topology, argparse.Namespace]:
    Settings()  # Workers with an invalid setting publish nothing.
    if model.startswith("-"):
        raise SettingsError(f"give the model before vLLM's flags, such as {model}")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to standard output.
        from modelexpress.engines.vllm.identity import command

        args = command.parse(model, flags)
        return *command.resolve(command.engine_config(args)), args


def run(model: str, flags: Sequence[str], as_json: bool) -> None:
    identity, topology, _ = resolve(model, flags)
    shards = [
        {**at._asdict(), "worker_rank": topology.worker_rank(at), "shard": topology.describe(at)}
        for at in topology.positions()
    ]
    fields, family = identity.to_dict(), family_of(identity)
    ids = {"mx_source_id": identity.mx_source_id, "family_id": family.mx_source_id if family else None}
    if as_json:
        print(json.dumps({**ids, "identity": fields, "shards": shards}, indent=2))
        return
    extras = {f"  {name}": value for name, value in fields.pop("extra_parameters").items()}
    rows = {**ids, **fields, "extra_parameters": "", **extras}
    for name, value in rows.items():
        print(f"{name:{max(map(len, rows))}}  {value}".rstrip())
    print("\nengine rank  worker_rank  shard")
    for rank, shard in enumerate(shards):
        print(f"{rank:11}  {shard['worker_rank']:11}  {shard['shard']}")
