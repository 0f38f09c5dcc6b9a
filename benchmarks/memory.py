"""Peak memory of a vLLM rank while it loads: by vLLM's own loader, from a peer, and after a pull that fails."""

import contextlib
import os

from benchmarks.peak import PeakMemory
from benchmarks.rows import at_most
from tests.support.processes import MODELEXPRESS, RegistryProcess

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def start_sampling():
    global _meter
    _meter = PeakMemory()


def peak_and_plain_bytes(rank):
    """The plain weights are those of the linear layers, which vLLM alone would free after packing them."""
    from vllm.model_executor.layers.linear import LinearBase

    layers = [layer for layer in rank.model.modules() if isinstance(layer, LinearBase) and not layer.weight.numel()]
    plain = sum(layer.input_size * layer.output_size * layer.weight.element_size() for layer in layers)
    return _meter.stop(), plain, rank.load_lines()


def spoil(rank):
    rank.model.model.norm.weight.data.add_(1)


def run():
    from tests.engines.vllm.loading import Loading
    from tests.engines.vllm.ranks import Replica

    registry = RegistryProcess(command=MODELEXPRESS)
    env = {"MX_SERVER_ADDRESS": registry.address, "VLLM_LOGGING_LEVEL": "ERROR"}

    @contextlib.contextmanager
    def rank(**options):
        replica = Replica(Loading, os.environ.get("MODEL", MODEL), env=env, before=start_sampling, **options)
        try:
            yield replica.wait().ranks[0]
        finally:
            replica.kill()

    def measure(origin, **options):
        with rank(**options) as loaded:
            peak, plain, lines = loaded.run(peak_and_plain_bytes)
        if origin and f"origin={origin}" not in lines[0]:
            raise RuntimeError(lines[0])
        return peak, plain

    try:
        storage, plain = measure(None, load_format="auto")
        with rank() as source:
            peer, _ = measure("peer")
            source.run(spoil)
            retry, _ = measure("storage")
    finally:
        registry.kill()
    sizes = f"vLLM's loader {storage / 1e9:.2f} GB; plain weights {plain / 1e9:.2f} GB"
    yield at_most(
        "Peak memory of a target less its plain weights, against storage", (peer - plain) / storage, 1.05, sizes
    )
    yield at_most("The same when the pull fails and storage takes over", (retry - plain) / storage, 1.05)
