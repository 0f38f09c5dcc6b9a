"""The registry process. `app.py` starts it, and the other files answer its calls.

It may use `registry.stores` and `swarm`.
"""
