"""Finds the memory that a model holds, and reads, writes and digests it. `discover.py` is the way in.

It may use torch and `pieces`, but knows nothing of the network.
"""
