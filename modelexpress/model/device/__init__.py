"""Copies and digests accelerator memory, by address.

It may use torch, Triton and `pieces`, but knows nothing of models or peers.
"""
