"""The commands that look at a fleet through its registry: `sources` and `diff`.

They use neither torch nor an engine.
"""
