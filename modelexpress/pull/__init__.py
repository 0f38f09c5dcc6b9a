"""Finds the sources of a shard and fills memory from them. `loop.py` is the one pull loop.

It may use `serve`, since a target relays what it has verified, and `swarm`.
"""
