"""Pieces over parallel sockets, with or without TLS.

It may use what `transport` may use.
"""
