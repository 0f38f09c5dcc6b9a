"""Works out what a launcher's settings mean for the shards of a model. `launchers.py` is the way in.

It may use `identity`, but no engine.
"""
