"""Where the registry keeps its state: in memory, or in Redis. `contract.py` says what a store does.

It may use `swarm`, but knows nothing of gRPC calls.
"""
