"""The device path on a real GPU: its digest, a pull between two processes, and what serving costs a source."""

import contextlib
import sys
import time

import torch

from benchmarks.rows import HEADER, Row, at_least
from modelexpress.model.weights import Weights
from modelexpress.selftest import model
from modelexpress.selftest.cases import Pair, Result, local_listener

NBYTES = 16 << 30
REPEATS = 5
DECODING_SECONDS = 3


def best_rate(job, nbytes):
    times = []
    for _ in range(REPEATS):
        torch.accelerator.synchronize()
        started = time.perf_counter()
        job()
        torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
    return nbytes / min(times) / 1e9


def digest_against_copy(nbytes):
    weights = Weights(model.empty_model(nbytes // model.LAYER_BYTES, torch.device("cuda", 0)), {})
    digest = best_rate(lambda: weights.digests(range(len(weights.pieces))), weights.pieces.nbytes)
    weights.release()
    source, target = torch.zeros((2, nbytes), dtype=torch.uint8, device="cuda")
    copy = best_rate(lambda: target.copy_(source), nbytes)
    return at_least("Digest against a copy on the GPU, speed", digest / copy, 1, f"GB/s: {digest:.0f} and {copy:.0f}")


def decoding_rate(listener, meanwhile):
    listener.call("start_decoding", False)
    deadline = time.monotonic() + DECODING_SECONDS
    while time.monotonic() < deadline:
        meanwhile()
    return listener.call("stop_decoding")


def pull(listener, pair, setting, transport):
    settings, result = pair.settings(setting), Result("cuda", transport, "")
    pair.measure(settings, result)
    ours, raw = result.bytes_per_second / 1e9, result.raw_bytes_per_second / 1e9
    beside = f"GB/s: {ours:.1f} and {raw:.1f}"
    yield at_least(f"Verified pull over {transport} against its raw copy, speed", ours / raw, 0.8, beside)

    idle = decoding_rate(listener, lambda: time.sleep(0.1))
    serving = decoding_rate(listener, lambda: pair.reader.call("keep_loading", settings, DECODING_SECONDS))
    measure = f"A source's decoding while it serves over {transport}, speed against idle"
    yield Row(measure, serving / idle, "none", True, f"idle {idle:.0f} steps a second")


def run():
    nbytes = min(NBYTES, torch.cuda.mem_get_info()[0] // 3)
    yield digest_against_copy(nbytes)
    torch.cuda.empty_cache()
    with local_listener() as listener, contextlib.closing(Pair(listener, "cuda", nbytes)) as pair:
        yield from pull(listener, pair, "tcp", "tcp")
        yield from pull(listener, pair, "auto", pair.best_transport())


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. `make bench` measures host memory.")
    print(torch.cuda.get_device_name(), HEADER, sep="\n")
    missed = False
    for row in run():
        print(row, flush=True)
        missed |= not row.met
    sys.exit(missed)
