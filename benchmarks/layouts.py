"""A vLLM target of another EP size against an exact match, and the planning for a model of DeepSeek's size."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.rows import Row, at_most
from modelexpress.parts.cover import Supplier, cover
from modelexpress.pieces.cutting import Pieces, Segments, piece_size_of_part
from modelexpress.pieces.overlap import Placement
from modelexpress.wire import peer_pb2
from tests.support.processes import CONTEXT, RegistryProcess

LARGE = {"hidden_size": 1024, "num_hidden_layers": 8, "num_experts": 32, "moe_intermediate_size": 512}
MANY = {"hidden_size": 64, "num_hidden_layers": 16, "num_experts": 64, "moe_intermediate_size": 32}
LAYERS, EXPERTS, RANKS = 61, 256, 32
EXPERT_TENSORS = (29_360_128, 7168, 14_680_064, 3584)


def run():
    """The ranks come from a fork server that has imported vLLM, so this part has a process of its own."""
    lines = subprocess.run([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True, check=True).stdout
    return [Row(*row) for row in json.loads(lines.splitlines()[-1])]


def measure():
    exact, other, storage, plain = compare(LARGE, 5)
    yield at_most("Another EP size, bytes received against the shard", other["received"] / other["shard"], 1.05)
    yield at_most("The same, whole load against an exact match", *ratio(other["seconds"], exact["seconds"], 1.2))
    yield Row("The same, transfer alone", *ratio(other["transfer"], exact["transfer"], "none", True))
    yield Row("A storage load that records its parts, against vLLM's own", *ratio(storage, plain, "none", True))
    exact, other, storage, plain = compare(MANY, 3)
    yield Row(
        "1,024 tiny experts, another EP size against an exact match",
        *ratio(other["seconds"], exact["seconds"], "none", True),
    )
    yield Row("The same, a storage load against vLLM's own", *ratio(storage, plain, "none", True))
    yield at_most(
        "Seconds to plan 61 layers of 256 experts from 32 ranks",
        planning_seconds(),
        0.2,
        "for one rank that needs them all",
    )


def ratio(ours, theirs, *target):
    return ours / theirs, *target, f"{ours:.2f} s and {theirs:.2f} s"


def compare(sizes, loads):
    from tests.engines.vllm.checkpoints import make
    from tests.engines.vllm.loading import Loading
    from tests.engines.vllm.ranks import Replica

    with contextlib.ExitStack() as stack:
        model = make("moe", Path(stack.enter_context(tempfile.TemporaryDirectory()), "moe"), **sizes)

        def start(registry, **options):
            stack.callback((replica := Replica(Loading, model, env=registry, **options)).kill)
            return replica.wait()

        registries = [{"MX_SERVER_ADDRESS": stack.enter_context(killing(RegistryProcess())).address} for _ in range(2)]
        alone, plain = start(registries[0]), start({}, load_format="auto")
        storage_seconds = [statistics.median(rank.run(timed)[0] for _ in range(loads)) for rank in (alone, plain)]
        plain.kill()
        start(registries[1], flags=["--enable-expert-parallel"], data_parallel_size=2)
        targets, results = [start(registry) for registry in registries], ([], [])
        for _ in range(loads):
            for target, result in zip(targets, results, strict=True):
                result += target.run(pulled)
        medians = [{name: statistics.median(row[name] for row in rows) for name in rows[0]} for rows in results]
        return *medians, *storage_seconds


@contextlib.contextmanager
def killing(server):
    try:
        yield server
    finally:
        server.kill()


def timed(rank):
    rank.unload()
    started = time.perf_counter()
    rank.load_again()
    return time.perf_counter() - started


def pulled(rank):
    from modelexpress.engines.process import process

    seconds = timed(rank)
    (share,) = process._shares
    summary = share.summary
    if summary.origin != "peer":
        raise RuntimeError(rank.load_lines()[-1])
    received = sum(summary.bytes_by_source.values())
    return {"seconds": seconds, "transfer": summary.transfer_seconds, "received": received, "shard": summary.bytes}


def cut(experts):
    """The pieces of a rank that holds this many experts of each layer."""
    size = np.tile(np.array(EXPERT_TENSORS) * experts, LAYERS)
    rows = [
        (layer * len(EXPERT_TENSORS) + tensor, slot * length, length, layer * experts + slot)
        for layer in range(LAYERS)
        for slot in range(experts)
        for tensor, length in enumerate(EXPERT_TENSORS)
    ]
    return size, Pieces(np.zeros_like(size), size, Segments(*np.array(rows).T), piece_size_of_part)


def planning_seconds():
    """From the sources' answers as they arrive, to the pieces that each will send."""
    signatures = np.array([os.urandom(16) for _ in range(LAYERS * EXPERTS)], object).reshape(LAYERS, EXPERTS)
    size, theirs = cut(EXPERTS // RANKS)
    placement = Placement(np.zeros_like(size), size, theirs.span, theirs.offset, theirs.length, theirs.first, size[:0])
    answers = []
    for held in np.split(signatures, RANKS, axis=1):
        listed = peer_pb2.Parts(placement=placement.to_wire())
        for signature, pieces in zip(held.flat, theirs.parts, strict=True):
            listed.parts.add(signature=signature, piece_digests=os.urandom(16 * len(pieces)), slices=bytes(200))
        answers.append(listed.SerializeToString())
    ours, wanted, times = cut(EXPERTS)[1], dict(enumerate(signatures.flat)), []
    for _ in range(5):
        started = time.perf_counter()
        found = cover(wanted, ours.parts, [Supplier("", "", peer_pb2.Parts.FromString(answer)) for answer in answers])
        planned = sum(overlap.pieces.bit_count() for overlap in found.overlaps.values())
        times.append(time.perf_counter() - started)
        if planned != len(ours):
            raise RuntimeError(f"the plan has {planned} of {len(ours)} pieces")
    return statistics.median(times)


if __name__ == "__main__":
    CONTEXT.set_forkserver_preload(["tests.engines.vllm.preload"])
    print(json.dumps(list(measure())))
