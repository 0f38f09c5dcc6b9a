"""How spans are cut into pieces, with no torch and no memory behind them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from modelexpress.pieces.cutting import Pieces, Segments, piece_size_of_part
from modelexpress.pieces.fragments import Fragments

MIB = 1 << 20
sizes = st.lists(st.integers(1, 50), min_size=1, max_size=12).map(np.array)


def bytes_of(pieces, piece):
    """Each byte as its span and its offset in that."""
    at = pieces.fragments(piece)
    runs = zip(pieces.span[at], pieces.offset[at], pieces.length[at], strict=True)
    return [(span, offset + step) for span, offset, length in runs for step in range(length)]


@given(sizes, st.integers(1, 40), st.integers(0, 12))
def test_each_byte_is_in_one_piece_and_no_piece_crosses_regions(size, piece_size, first_of_second_region):
    region = (np.arange(size.size) >= first_of_second_region).astype(np.int64)
    pieces = Pieces(region, size, piece_size=lambda _: piece_size)
    cut = [bytes_of(pieces, piece) for piece in range(len(pieces))]
    every_byte = [(span, offset) for span, length in enumerate(size) for offset in range(length)]
    assert [byte for piece in cut for byte in piece] == every_byte
    assert pieces.size == list(map(len, cut)) and max(pieces.size) <= piece_size
    assert [{region[span] for span, _ in piece} for piece in cut] == [{each} for each in pieces.region]


@given(sizes)
def test_a_part_is_cut_alike_whichever_parts_lie_beside_it(size):
    def cut(size):
        pieces = Pieces(np.zeros_like(size), size, Segments.of_spans(size), piece_size_of_part)
        return [[pieces.size[piece] for piece in part] for part in pieces.parts]

    size = size * 1_000_003
    assert cut(size) == [cut(size[part : part + 1])[0] for part in range(size.size)]


def test_pieces_have_from_1_to_16_mib():
    def largest(nbytes):
        return max(Pieces(np.array([0]), np.array([nbytes])).size)

    assert [largest(10 * MIB), largest(75_000 * MIB)] == [MIB, 16 * MIB]


@given(sizes, st.integers(1, 40))
def test_chunks_of_a_stream_name_the_same_addresses_in_order(length, nbytes):
    def addresses(fragments):
        return [start + step for start, count in zip(*fragments, strict=True) for step in range(count)]

    stream = Fragments(np.arange(length.size) * 100, length)
    whole = addresses(stream)
    expected = [whole[start : start + nbytes] for start in range(0, len(whole), nbytes)]
    assert list(map(addresses, stream.chunks(nbytes))) == expected
