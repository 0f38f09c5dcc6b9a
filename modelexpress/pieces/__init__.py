"""Describes bytes without holding them: how they are cut into pieces, their layout, and their digests.

It may use NumPy, but not torch.
"""
