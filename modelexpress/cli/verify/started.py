"""Starts one replica from storage and one from that peer, on this host, and compares them."""

import contextlib
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from modelexpress import p2p_pb2
from modelexpress.cli.fleet.families import sharing
from modelexpress.cli.identity import resolve
from modelexpress.cli.verify.answers import PROMPTS, Answers, agreement, ask, differences, served_models
from modelexpress.cli.verify.replica import Replica
from modelexpress.errors import SettingsError
from modelexpress.identity.source import SourceIdentity
from modelexpress.pull.peer_client import Source
from modelexpress.registry.client.connection import MxClient
from modelexpress.registry.client.trust import Trust
from modelexpress.registry.server.app import embedded
from modelexpress.settings import Settings
from modelexpress.text import rate_text, size_text
from modelexpress.wire import peer_pb2

_MEMORY_SHARE = 0.4

Ranks = dict[str, peer_pb2.Description]


def run(model: str, flags: Sequence[str], own_flags: tuple[str, str], tolerance: float, start_timeout: float) -> bool:
    """`own_flags` are the source's and the target's, as a shell would take them."""
    console = Console(markup=False, highlight=False, soft_wrap=True, width=None if sys.stdout.isatty() else 160)
    for name in ("MX_TLS_DIR", "MX_TLS_MUTUAL"):  # All is on loopback, which a cluster's certificate does not name.
        os.environ.pop(name, None)
    os.environ.pop("MX_REQUIRE_PEERS", None)  # The first replica has to read storage.
    environment = dict(os.environ)  # Before vLLM's config edits it.
    console.print("Reading the model's configuration")
    layouts = {text: _Layout.of(model, flags, text) for text in own_flags}
    source, target = (layouts[text] for text in own_flags)
    import torch  # Only now, since `_Layout.of` explains a missing engine.

    if (verdict := sharing(source.identity, target.identity))[0] == "none":
        raise SettingsError(f"the source's and the target's flags differ in more than the layout. {verdict[1]}")
    logs = Path(tempfile.mkdtemp(prefix="modelexpress-verify-"))
    source_id, workers = target.identity.mx_source_id, max(source.workers, target.workers)
    console.print(f"{target.identity.model_name} is {source_id}, on {target.workers} rank(s). Logs are in {logs}")

    def start(name: str, layout: _Layout, index: int, variables: Mapping[str, str]) -> Replica:
        more_flags, devices = place(index, workers, torch.cuda.device_count(), environment)
        api_key = layout.api_key or environment.get("VLLM_API_KEY", "")
        return Replica([model, *more_flags, *layout.flags], {**variables, **devices}, logs / f"{name}.log", api_key)

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    settings = Settings()
    ranks: list[Ranks] = []
    answers = []
    with contextlib.ExitStack() as stack:
        registry = str(stack.enter_context(embedded(settings)))
        client = stack.enter_context(contextlib.closing(MxClient(registry)))
        ours = {"MX_SERVER_ADDRESS": registry, "MODEL_EXPRESS_URL": registry, "MX_WORKER_HOST": "127.0.0.1"}
        for index, (name, layout) in enumerate([("source", source), ("target", target)]):
            console.print(f"Starting the {name}, from {'that peer' if index else 'storage'}")
            replica = stack.enter_context(contextlib.closing(start(name, layout, index, environment | ours)))
            earlier = {worker_id for known in ranks for worker_id in known}
            progress = _Progress(console, client, len(earlier), layout.workers)
            replica.wait_until_ready(start_timeout, progress.tick)
            ranks.append({k: v for k, v in _published(client, settings).items() if k not in earlier})
            console.print(f"  ready after {progress.seconds:.0f} s; sending {len(PROMPTS)} prompts")
            answers.append(layout.ask(replica))
    if source.flags != target.flags:
        console.print("Another layout rounds otherwise, so starting the target again, from storage, to compare")
        alone = {name: value for name, value in environment.items() if name not in ours}
        with contextlib.closing(start("reference", target, 0, alone)) as replica:
            replica.wait_until_ready(start_timeout, lambda: None)
            answers[0] = target.ask(replica)

    console.print(_table(ranks), soft_wrap=False)
    problems = judge(source_id, target.workers, ranks[1], answers[0], answers[1], tolerance)
    for problem in problems:
        console.print(f"FAILED: {problem}", style="red")
    if not problems:
        rest = sum(rank.summary.bytes_from_storage for rank in ranks[1].values())
        but = f" but for {size_text(rest)}" if rest else ""
        console.print(f"PASSED: every rank came from a peer{but}, and {agreement(answers[0], tolerance)}.")
    return not problems


class _Layout(NamedTuple):
    flags: list[str]
    identity: SourceIdentity
    workers: int
    dp: int
    api_key: str

    @classmethod
    def of(cls, model: str, common: Sequence[str], own: str) -> "_Layout":
        try:
            flags = [*common, *shlex.split(own)]
        except ValueError as error:
            raise SettingsError(f"cannot read the flags {own!r}: {error}. Quote them as a shell would.") from None
        identity, topology, args = resolve(model, flags)
        if identity.extra_parameters["runner"] != "generate":
            raise SettingsError("verify compares generated text, so it needs a generative model")
        return cls(flags, identity, len(topology.positions()), topology.dp, (args.api_key or [""])[0])

    def ask(self, replica: Replica) -> Answers:
        return ask(replica, served_models(replica)[0], range(self.dp))


def place(index: int, workers: int, gpus: int, environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Flags and variables that let two replicas fit: GPUs of their own, or under half the memory each."""
    if gpus >= 2 * workers:
        visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        return [], {"CUDA_VISIBLE_DEVICES": ",".join(visible[index * workers : (index + 1) * workers])}
    # On the CPU, the ranks of a replica also share one memory.
    return ["--gpu-memory-utilization", str(_MEMORY_SHARE if gpus else round(_MEMORY_SHARE / workers, 3))], {}


def judge(source_id: str, workers: int, target: Ranks, expected: Answers, got: Answers, tolerance: float) -> list[str]:
    problems = [
        f"rank {rank.rank} came from storage: {rank.summary.reason}"
        for rank in target.values()
        if rank.summary.origin != "peer" and not rank.summary.bytes_by_source
    ]
    reported = sum(rank.mx_source_id == source_id for rank in target.values())
    if reported != workers:
        problems.append(f"{reported} of the target's {workers} rank(s) share {source_id}; its log says why")
    return problems + differences(expected, got, tolerance)


class _Progress:
    def __init__(self, console: Console, client: MxClient, earlier: int, workers: int) -> None:
        self._console, self._client, self._earlier, self._workers = console, client, earlier, workers
        self._started = time.monotonic()
        self._shown = (0, 0)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def tick(self) -> None:
        listed = self._client.list_sources(status_filter=p2p_pb2.SOURCE_STATUS_READY).instances
        state = (min(len(listed) - self._earlier, self._workers), int(self.seconds // 30))
        if state != self._shown:
            self._shown = state
            self._console.print(f"  {self.seconds:3.0f} s: {state[0]} of {self._workers} rank(s) hold their weights")


def _published(client: MxClient, settings: Settings) -> Ranks:
    ranks = {}
    for ref in client.list_sources(status_filter=p2p_pb2.SOURCE_STATUS_READY).instances:
        endpoint = client.get_metadata(ref.mx_source_id, ref.worker_id).worker.worker_grpc_endpoint
        ranks[ref.worker_id] = Source(ref.worker_id, endpoint, Trust(settings)).description
    return ranks


def _table(replicas: list[Ranks]) -> Table:
    table = Table("replica", "rank", "shard", "experts held", "origin", "bytes", "rate")
    for name, ranks in zip(("source", "target"), replicas, strict=True):
        for rank in sorted(ranks.values(), key=lambda rank: (rank.mx_source_id, rank.rank)):
            load = rank.summary
            origin = f"peer ({load.transport})" if load.transport else load.origin
            origin += f" and storage ({size_text(load.bytes_from_storage)})" if load.transport and load.reason else ""
            sizes = size_text(load.bytes), rate_text(load.bytes, load.transfer_seconds)
            table.add_row(name, str(rank.rank), load.shard, load.experts or "-", origin, *sizes)
    return table
