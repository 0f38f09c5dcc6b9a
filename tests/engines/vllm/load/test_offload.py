"""vLLM's two offloaders, with a stand-in for the GPU that they move weights off."""

import pytest
from vllm.model_executor.offloader import get_offloader

from tests.engines.vllm.load.test_generation import flip_bits, origins
from tests.zoo.offload import pretend_to_offload

pytestmark = [pytest.mark.vllm, pytest.mark.generates]

BY_SIZE = {"cpu_offload_gb": 0.002}
PREFETCHED = {"offload_group_size": 1, "offload_params": {"experts"}}


def offloaded_layers(rank):
    """An offloader gives each layer that it has moved a `forward` of its own."""
    return [name for name, module in rank.worker.get_model().named_modules() if "forward" in vars(module)]


def spoil_offloaded_experts(rank):
    for layer in getattr(get_offloader(), "module_offloaders", ()):
        for parameter in layer._param_offloaders.values():
            parameter._cpu_storage.neg_()
    flip_bits(rank, "w2_weight")


@pytest.mark.parametrize("options", [BY_SIZE, PREFETCHED], ids=["by size", "prefetched"])
def test_a_peer_load_and_a_fallback_both_offload_and_answer_as_vllm_does(options, checkpoint, registry, start):
    def replica(**more):
        return start(checkpoint("moe"), before=pretend_to_offload, **options, **more)

    plain, source = replica(wait=False, load_format="auto"), replica()
    expected, (layers,) = plain.answers(), plain.run(offloaded_layers)
    plain.kill()
    target = replica()
    assert origins(target) == [["peer"]], target.log()
    assert layers and target.run(offloaded_layers) == [layers] and target.answers() == source.answers() == expected
    target.kill()

    source.run(spoil_offloaded_experts)
    fallback = replica()
    assert origins(fallback) == [["storage"]] and "failed its digest check" in fallback.load_lines()[0][0]
    assert fallback.run(offloaded_layers) == [layers] and fallback.answers() == expected
