import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modelexpress.weights.digest import DeviceDigest, host_digest, row_keys

SIZE = 100_000
DATA = torch.frombuffer(bytearray(random.Random(1).randbytes(SIZE)), dtype=torch.uint8)


def on_host(*fragments):
    return host_digest(fragment.numpy().data for fragment in fragments)


def on_device(*fragments):
    return DeviceDigest(torch.device("cpu"), SIZE + 1)(fragments)


each_digest = pytest.mark.parametrize("digest", [on_host, on_device])


def test_digests_are_pinned():
    """Peers of different releases compare these."""
    assert (on_host(DATA).hex(), on_device(DATA).hex()) == (
        "12b822406ee170b856a7ec87fe012174",
        "bc7269ed2015fff9eff0170019c6911a",
    )


@each_digest
@given(st.sets(st.integers(0, SIZE * 8 - 1), min_size=1, max_size=4))
def test_flipped_bits(digest, bits):
    changed = DATA.clone()
    for bit in bits:
        changed[bit // 8] ^= 1 << bit % 8
    assert digest(changed) != digest(DATA)


@each_digest
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@given(first=st.integers(0, 4000), distance=st.sampled_from([1, 2, 4, 2048, 4096, 8192]))
def test_paired_sign_flips(digest, dtype, first, distance):
    values = torch.ones(SIZE // dtype.itemsize, dtype=dtype)
    changed = values.clone()
    changed[[first, first + distance]] *= -1
    assert digest(changed.view(torch.uint8)) != digest(values.view(torch.uint8))


def test_no_two_words_of_a_row_can_cancel_or_swap_unseen():
    """Either would need two keys that are equal or opposite modulo 2**33."""
    low = row_keys() % 2**33
    assert torch.minimum(low, 2**33 - low).unique().numel() == low.numel()


@each_digest
@pytest.mark.parametrize("block", [4, 8, 256, 4096, 16384, 32768])
def test_swapped_blocks(digest, block):
    assert digest(DATA[block : 2 * block], DATA[:block], DATA[2 * block :]) != digest(DATA)


@each_digest
def test_fragment_boundaries_do_not_matter_and_length_does(digest):
    assert digest(DATA[:3], DATA[3:50_001], DATA[50_001:]) == digest(DATA)
    assert digest(DATA, torch.zeros(1, dtype=torch.uint8)) != digest(DATA)


def test_scratch_space_carries_nothing_over():
    digest = DeviceDigest(torch.device("cpu"), SIZE)
    digest([DATA])
    assert digest([DATA[:7]]) == on_device(DATA[:7])


@pytest.mark.gpu
def test_a_gpu_agrees_with_the_cpu():
    assert DeviceDigest(torch.device("cuda"), SIZE)([DATA[:5].cuda(), DATA[5:].cuda()]) == on_device(DATA)
