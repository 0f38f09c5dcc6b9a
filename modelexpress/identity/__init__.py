"""Says which weights these are: the source identity, its hash, and how parallel sizes make shards.

It may use the settings, but neither torch nor an engine.
"""
