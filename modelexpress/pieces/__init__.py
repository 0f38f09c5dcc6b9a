"""Bytes as pieces: their layout, how they are cut, their digests, and the `PieceStore` that holds them.

It may use NumPy, but not torch.
"""
