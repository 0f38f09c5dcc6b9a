"""Carries compile caches from a replica that has warmed up to one that is about to compile.

It may use `pull` and `serve`, but no engine.
"""
