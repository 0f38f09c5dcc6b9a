"""Offers shards to other workers. `worker.py` owns the server and the shares, and closes them in order.

It may use `registry.client` and `transport`.
"""
