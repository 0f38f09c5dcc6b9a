"""The device's digest against the xxhash library: under Triton's interpreter, and on a GPU where there is one."""

import logging
import random
import sys

import numpy as np
import pytest
import torch
import xxhash

from modelexpress.model.device import digester
from modelexpress.model.device.accelerator import HOST, Accelerator, accelerator_for
from modelexpress.model.memory import DeviceMemory
from modelexpress.model.weights import Weights
from modelexpress.pieces.fragments import Fragments
from modelexpress.pieces.regions import HostMemory

INTERPRETED = {"TRITON_INTERPRET": "1"}
# Each side of where xxh3 changes its formula, and of the ends of a stripe, a block, a chain's round and a tile.
EDGES = [
    edge + step for edge in (1, 16, 128, 240, 256, 1024, 2048, 32 << 10, 64 << 10, 65 << 10) for step in (-1, 0, 1)
]


class Digesting:
    def __init__(self, device):
        self.data = random.Random(1).randbytes(1 << 25 if device != "cpu" else 1 << 18)
        self.memory = torch.frombuffer(bytearray(self.data), dtype=torch.uint8).to(device)
        self.accelerator = accelerator_for(self.memory.device)
        self.accelerator.synchronize()
        self.kernels = digester.kernels_for(self.accelerator)
        assert self.kernels

    def differing(self, inputs, launch_bytes=digester.LAUNCH_BYTES):
        """Each input is a list of offsets and lengths. Returns those whose digest is not xxhash's."""
        digester.LAUNCH_BYTES = launch_bytes
        offsets, lengths = np.array([f for each in inputs for f in each], np.int64).reshape(-1, 2).T
        fragments, counts = Fragments(self.memory.data_ptr() + offsets, lengths), np.array(list(map(len, inputs)))
        found = digester.Digester(self.accelerator, self.kernels).digests(fragments, counts)
        expected = [xxhash.xxh3_128_digest(b"".join(self.data[at : at + n] for at, n in each)) for each in inputs]
        return [each for each, ours, theirs in zip(inputs, found, expected, strict=True) if ours != theirs]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, spawn):
    return spawn(Digesting, request.param, env=INTERPRETED if request.param == "cpu" else {})


@pytest.mark.slow
def test_the_kernel_equals_xxhash_at_every_edge(device):
    assert device.differing([[(length % 8, length)] for length in EDGES]) == []


@pytest.mark.slow
def test_the_kernel_equals_xxhash_for_random_fragment_lists(device):
    chance = random.Random(2)

    def fragment():
        return chance.randrange(100_000), chance.choice([0, 0, 1, 3, 7, 8, 9, 63, *(chance.randrange(9000),) * 3])

    inputs = [[fragment() for _ in range(chance.randrange(12))] for _ in range(30)] + [[], [(5, 0)], [(1, 1)] * 300]
    assert device.differing(inputs) == []


@pytest.mark.slow
def test_inputs_beyond_one_launch_reuse_the_scratch_memory(device):
    assert device.differing([[(3, 40_000)], [(8, 300)], [(0, 70_001), (1, 5)], [(7, 999)]], 64 << 10) == []


@pytest.mark.gpu
def test_a_gpu_digests_pieces_of_the_largest_size(spawn):
    inputs = [[(n, 16 << 20)] for n in range(200)] + [[(1, (8 << 20) - 3), (0, 5), (64, (8 << 20) - 2)]]
    assert spawn(Digesting, "cuda").differing(inputs) == []


class Compiling:
    def binary_sizes(self, *target):
        import triton
        from triton.backends.compiler import GPUTarget

        from modelexpress.model.device import kernels

        types = dict.fromkeys(["keys", "sums", "digests"], "*u64") | dict.fromkeys(["first_input", "end_input"], "i32")
        sizes = []
        for kernel, warps in [(kernels.sum_blocks, 8), (kernels.finish_digests, 1), (kernels.copy_rows, 4)]:
            source = triton.compiler.ASTSource(kernel, {name: types.get(name, "*i64") for name in kernel.arg_names})
            sizes.append(len(triton.compile(source, GPUTarget(*target), {"num_warps": warps}).kernel))
        return sizes


OTHER_GPUS = [pytest.param(target, marks=pytest.mark.sweep) for target in [("cuda", 80, 32), ("cuda", 100, 32)]]


@pytest.mark.parametrize("target", [("cuda", 90, 32), ("hip", "gfx942", 64), *OTHER_GPUS], ids=str)
@pytest.mark.slow
def test_the_kernels_compile(spawn, tmp_path, target):
    assert min(spawn(Compiling, env={"TRITON_CACHE_DIR": str(tmp_path)}).binary_sizes(*target)) > 1000


@pytest.mark.parametrize("memory", [HostMemory, DeviceMemory])
def test_digests_are_pinned(memory):
    """Peers of different releases compare these."""
    data = torch.frombuffer(bytearray(random.Random(1).randbytes(100_000)), dtype=torch.uint8)
    tensors = {"a": data[:3].clone(), "b": data[3:50_001].clone(), "c": data[50_001:].clone()}
    assert Weights(tensors, {}, host=memory).take_manifest()[0].hex() == "12b822406ee170b856a7ec87fe012174"


def test_without_triton_digests_go_through_the_host_and_the_log_says_so_once(monkeypatch, caplog):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", None)
    accelerator, tensors = Accelerator(HOST), {"w": torch.arange(3 << 20)}
    monkeypatch.setattr("modelexpress.model.memory.accelerator_for", lambda device: accelerator)
    with caplog.at_level(logging.WARNING):
        manifests = [Weights(tensors, {}, host=DeviceMemory).take_manifest() for _ in range(2)]
    assert manifests == [Weights(tensors, {}).take_manifest()] * 2
    assert caplog.text.count("go through the host") == 1
