"""The choice of a storage reader. The fast ones need CUDA, so a stand-in takes their place."""

import functools

import pytest
from safetensors.torch import load_file

from tests.engines.vllm.load.test_generation import origins

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    "flags, is_cuda, installed, expected",
    [
        ([], True, ["fastsafetensors", "instanttensor"], "instanttensor"),
        ([], True, ["fastsafetensors"], "fastsafetensors"),
        ([], True, [], ""),
        ([], False, ["instanttensor"], ""),
        (["-pp", "2"], True, ["instanttensor"], ""),
        (["--safetensors-load-strategy", "eager"], True, ["instanttensor"], ""),
    ],
)
def test_the_fastest_that_can_run_is_chosen(flags, is_cuda, installed, expected, checkpoint, config_of, monkeypatch):
    from modelexpress.engines.vllm.load import readers

    config = config_of(checkpoint("dense"), *flags)
    monkeypatch.setattr(type(readers.current_platform), "is_cuda", lambda self: is_cuda)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name in installed)
    assert (readers.fastest(config, is_draft=False), readers.fastest(config, is_draft=True)) == (expected, "")


def fail_after(count):
    from modelexpress.engines.vllm.load import readers

    def read(files, shows_bar):
        yield from sorted(load_file(files[0]).items(), reverse=True)[:count]
        raise MemoryError("no room")

    readers.fastest = lambda config, is_draft: "instanttensor"
    readers.weight_utils.instanttensor_weights_iterator = read


@pytest.mark.generates
def test_the_usual_reader_finishes_for_one_that_fails_and_the_id_is_the_same(checkpoint, registry, start):
    plain = start(checkpoint("moe"), wait=False, load_format="auto")
    source = start(checkpoint("moe"), before=functools.partial(fail_after, 9))
    assert any("instanttensor has failed" in line for line in source.log()[0])
    target = start(checkpoint("moe"))
    assert origins(target) == [["peer"]]
    assert source.answers() == target.answers() == plain.answers()
