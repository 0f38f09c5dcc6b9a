"""Triton kernels: xxh3-128 of inputs over 240 bytes, and many small copies at once.

Within a block of 1 KiB, xxh3 only adds into eight 64-bit lanes. So `sum_blocks` sums all blocks at once, and
`finish_digests` then folds each input's sums in order.

An input is a run of fragments. All fragments are numbered, and lie end to end on an imaginary line: fragment `f` is at
`addresses[f]` in memory, and covers the line from `starts[f]` to `starts[f + 1]`. Input `i` has the fragments from
`firsts[i]` to `firsts[i + 1]`, and is summed in the tiles from `tiles[i]` to `tiles[i + 1]`.
"""

import triton
import triton.language as tl

from modelexpress.pieces import xxh3

_TILE_BLOCKS = tl.constexpr(xxh3.TILE_BLOCKS)
_SCRAMBLE_KEYS = tl.constexpr(xxh3.SCRAMBLE_KEYS)
_LAST_STRIPE_KEYS = tl.constexpr(xxh3.LAST_STRIPE_KEYS)
_MERGE_KEYS = tl.constexpr(xxh3.MERGE_KEYS)
_INITIAL_LANES = tl.constexpr(xxh3.INITIAL_LANES)
_PRIME32_1 = tl.constexpr(xxh3.PRIME32[0])
_PRIME64_1 = tl.constexpr(xxh3.PRIME64[0])
_PRIME64_2 = tl.constexpr(xxh3.PRIME64[1])
_AVALANCHE = tl.constexpr(xxh3.AVALANCHE)
_ALL_BITS = tl.constexpr((1 << 64) - 1)
# The loads of this many blocks' sums are in flight together, or each step of the chain would wait for memory.
_CHAIN_STEPS = tl.constexpr(64)
_COPY_BYTES = tl.constexpr(4096)

# Triton would otherwise compile again, in the middle of a pull, when an argument's value or alignment changes.
_ARGUMENTS = ["keys", "addresses", "starts", "firsts", "tiles", "sums", "first_input"]


@triton.jit
def _search(table: tl.tensor, low: tl.tensor, high: tl.tensor, value: tl.tensor) -> tl.tensor:
    """The last index from `low` up to `high` whose entry is at most `value`."""
    found = low + value * 0
    count = high - low
    while count > 1:
        half = count // 2
        found = tl.where(tl.load(table + found + half) <= value, found + half, found)
        count -= half
    return found


@triton.jit
def _word_at(words: tl.tensor, shift: tl.tensor, first_wanted: tl.tensor, second_wanted: tl.tensor) -> tl.tensor:
    """The word that starts `shift` bits into the aligned word at `words`. A GPU cannot load an unaligned one."""
    first = tl.load(words, first_wanted, 0)
    second = tl.load(words + 1, second_wanted & (shift != 0), 0)
    return (first >> shift) | (second << 1 << (63 - shift))


@triton.jit
def _low_bytes(count: tl.tensor) -> tl.tensor:
    """A mask of from none to all 8 bytes. It shifts twice, since a shift by 64 is undefined."""
    half = (tl.minimum(tl.maximum(count, 0), 8) * 4).to(tl.uint64)
    return (tl.full(count.shape, 1, tl.uint64) << half << half) - 1


@triton.jit
def _gather(
    addresses: tl.tensor, starts: tl.tensor, low: tl.tensor, high: tl.tensor, position: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The words at these positions on the line, each put together from the fragments that it crosses."""
    fragment = _search(starts, low, high, position)
    word = tl.zeros(position.shape, tl.uint64)
    while tl.max(wanted.to(tl.int32)) > 0:
        start = tl.load(starts + fragment, wanted, 0)
        end = tl.load(starts + fragment + 1, wanted, 0)
        address = tl.load(addresses + fragment, wanted, 0)
        at = address + position - start
        aligned = at & -8
        # An aligned word that holds a byte of the fragment is on one of its pages, so loading it cannot fault.
        part = _word_at(
            aligned.to(tl.pointer_type(tl.uint64)),
            ((at & 7) * 8).to(tl.uint64),
            wanted & (aligned + 8 > address),
            wanted & (aligned + 8 < address + end - start),
        )
        word |= part & (_low_bytes(end - position) ^ _low_bytes(start - position))
        wanted &= end < position + 8
        fragment += 1
    return word


@triton.jit
def _product(word: tl.tensor, key: tl.tensor) -> tl.tensor:
    mixed = word ^ key
    return mixed.to(tl.uint32).to(tl.uint64) * (mixed >> 32)


@triton.jit
def _swap_neighbours(lanes: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(lanes, (lanes.numel // 2, 2)))
    return tl.reshape(tl.join(odd, even), lanes.shape)


@triton.jit(do_not_specialize=[*_ARGUMENTS, "end_input"])
def sum_blocks(
    keys: tl.tensor,
    addresses: tl.tensor,
    starts: tl.tensor,
    firsts: tl.tensor,
    tiles: tl.tensor,
    sums: tl.tensor,
    first_input: tl.tensor,
    end_input: tl.tensor,
) -> None:
    """One program for each tile. It reads each byte once, and leaves 64 bytes for each block in `sums`."""
    program = tl.program_id(0).to(tl.int64)
    tile = tl.load(tiles + first_input) + program
    index = _search(tiles, first_input.to(tl.int64), end_input.to(tl.int64), tile)
    low, high = tl.load(firsts + index), tl.load(firsts + index + 1)
    start = tl.load(starts + low)
    # The stripe of 64 bytes that holds the input's last byte has keys of its own, and is left to `finish_digests`.
    end = start + (tl.load(starts + high) - start - 1) // 64 * 64
    start += (tile - tl.load(tiles + index)) * (_TILE_BLOCKS * 1024)
    count = tl.minimum(end - start, _TILE_BLOCKS * 1024).to(tl.int32) // 8
    low = _search(starts, low, high, start)

    block, lane = tl.arange(0, _TILE_BLOCKS)[:, None], tl.arange(0, 8)[None, :]
    words = tl.zeros((_TILE_BLOCKS, 8), tl.uint64)
    products = tl.zeros((_TILE_BLOCKS, 8), tl.uint64)
    if start + count * 8 <= tl.load(starts + low + 1):  # Nearly every tile lies within one fragment.
        at = tl.load(addresses + low) + start - tl.load(starts + low)
        aligned, shift = (at & -8).to(tl.pointer_type(tl.uint64)), ((at & 7) * 8).to(tl.uint64)
        for stripe in tl.static_range(16):
            place = block * 128 + lane + stripe * 8
            word = _word_at(aligned + place, shift, place < count, place < count)
            words += word
            products += tl.where(place < count, _product(word, tl.load(keys + stripe + lane)), 0)
    else:
        for stripe in range(16):
            place = block * 128 + lane + stripe * 8
            word = _gather(addresses, starts, low, high, start + place * 8, place < count)
            words += word
            products += tl.where(place < count, _product(word, tl.load(keys + stripe + lane)), 0)
    tl.store(sums + (program * _TILE_BLOCKS + block) * 8 + lane, products + _swap_neighbours(words))


@triton.jit
def _scramble(lanes: tl.tensor, key: tl.tensor) -> tl.tensor:
    return (lanes ^ (lanes >> 47) ^ key) * _PRIME32_1


@triton.jit
def _merge(lanes: tl.tensor, keys: tl.tensor, seed: tl.tensor) -> tl.tensor:
    left, right = tl.split(tl.reshape(lanes ^ tl.load(keys + tl.arange(0, 8)), (4, 2)))
    merged = seed + tl.sum((left * right) ^ tl.umulhi(left, right))
    merged = (merged ^ (merged >> 37)) * _AVALANCHE
    return merged ^ (merged >> 32)


@triton.jit(do_not_specialize=[*_ARGUMENTS, "digests"])
def finish_digests(
    keys: tl.tensor,
    addresses: tl.tensor,
    starts: tl.tensor,
    firsts: tl.tensor,
    tiles: tl.tensor,
    sums: tl.tensor,
    first_input: tl.tensor,
    digests: tl.tensor,
) -> None:
    """One program for each input. It stores the digest's high word, and then its low word."""
    index = first_input.to(tl.int64) + tl.program_id(0)
    low, high = tl.load(firsts + index), tl.load(firsts + index + 1)
    end = tl.load(starts + high)
    length = end - tl.load(starts + low)
    lane = tl.arange(0, 8)
    sums += (tl.load(tiles + index) - tl.load(tiles + first_input)) * (_TILE_BLOCKS * 8)

    lanes, key = tl.load(keys + _INITIAL_LANES + lane), tl.load(keys + _SCRAMBLE_KEYS + lane)
    blocks = (length - 1) // 1024
    while blocks >= _CHAIN_STEPS:
        for step in tl.static_range(_CHAIN_STEPS):
            lanes = _scramble(lanes + tl.load(sums + step * 8 + lane), key)
        sums += _CHAIN_STEPS * 8
        blocks -= _CHAIN_STEPS
    while blocks > 0:
        lanes = _scramble(lanes + tl.load(sums + lane), key)
        sums += 8
        blocks -= 1

    last = _gather(addresses, starts, low, high, end - 64 + lane * 8, lane < 8)
    lanes += tl.load(sums + lane) + _product(last, tl.load(keys + _LAST_STRIPE_KEYS + lane)) + _swap_neighbours(last)
    size = length.to(tl.uint64)
    tl.store(digests + 2 * index, _merge(lanes, keys + _MERGE_KEYS + 8, (size * _PRIME64_2) ^ _ALL_BITS))
    tl.store(digests + 2 * index + 1, _merge(lanes, keys + _MERGE_KEYS, size * _PRIME64_1))


@triton.jit(do_not_specialize=["rows"])
def copy_rows(rows: tl.tensor) -> None:
    """One program for each row of three numbers: where to, where from, and how many bytes."""
    row = rows + 3 * tl.program_id(0)
    to, source = tl.load(row).to(tl.pointer_type(tl.uint8)), tl.load(row + 1).to(tl.pointer_type(tl.uint8))
    left, byte = tl.load(row + 2), tl.arange(0, _COPY_BYTES)
    while left > 0:
        tl.store(to + byte, tl.load(source + byte, byte < left), byte < left)
        to += _COPY_BYTES
        source += _COPY_BYTES
        left -= _COPY_BYTES
