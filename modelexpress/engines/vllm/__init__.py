"""Loads and refits vLLM 0.32 to 0.35. vLLM imports `plugin.py` and `loader.py`.

It may use vLLM, and is the only code that does.
"""
