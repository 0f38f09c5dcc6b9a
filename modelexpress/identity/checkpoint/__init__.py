"""Names the content of a checkpoint, on evidence. `revision.py` is the way in.

It may use the file system and object stores, but neither torch nor an engine.
"""
