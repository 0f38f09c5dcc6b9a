"""What the adapters do alike with a model that they have built: its parts, its draft and its memory.

It may use `model`, `parts` and `serve`, but no engine.
"""
