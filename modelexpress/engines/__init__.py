"""Adapts loads, refits and caches to each engine. The files here are what the engines have in common.

It may use `load`, `refit` and `caches`. Nothing outside it imports an engine.
"""
