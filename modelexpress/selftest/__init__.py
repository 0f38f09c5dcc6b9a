"""Proves a host's memory kinds and transports with made-up weights, in processes of its own.

It may use `load` and the registry server, but no engine.
"""
