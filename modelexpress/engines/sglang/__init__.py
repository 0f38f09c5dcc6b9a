"""Loads SGLang replicas. SGLang imports `loader.py`.

It may use SGLang, and is the only code that does.
"""
