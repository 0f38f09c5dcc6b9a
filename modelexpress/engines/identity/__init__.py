"""How any engine names its weights: from its table of settings, and from the checkpoint that it would read.

It imports no engine.
"""
