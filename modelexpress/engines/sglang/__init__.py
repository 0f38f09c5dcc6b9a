"""Loads SGLang replicas. SGLang imports `plugin.py` and `loader.py`.

It may use SGLang, and is the only code that does.
"""
