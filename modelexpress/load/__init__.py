"""Loads one rank: from peers if all ranks can, else from storage, and then shares it.

`steps.py` has those steps, and `from_peers.py` has the search, the wait and the pull.
It may use `model`, `pull` and `serve`, but no engine.
"""
