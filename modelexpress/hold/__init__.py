"""The holder: a source with no engine, which keeps shards and archives in a folder. `holder.py` is its main loop.

It may use `pull`, `serve` and the rules for code in `caches`, and it needs no torch.
"""
