"""A model as parts, which ranks of different layouts have in common: each expert, and the rest of each layer.

`history.py` watches a load, and `describe.py` turns what it saw into a signature for each part. `cover.py` then finds
who holds the same. It may use `model` and `pieces`, and does no I/O.
"""
