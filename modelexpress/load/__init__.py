"""Loads one rank: from peers if all ranks can, else from storage, and then shares it. Start at `steps.py`.

It may use `pull` and `serve`, but no engine.
"""
