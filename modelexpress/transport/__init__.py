"""Moves pieces from a source to a target. `contract.py` says how, and `choice.py` picks among the ways.

It may use `pieces` and `access`, but neither torch nor the registry.
"""
