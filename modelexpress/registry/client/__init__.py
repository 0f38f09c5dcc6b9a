"""How workers and commands call the registry.

It may use the files beside it in `registry`, but not the server or its stores.
"""
