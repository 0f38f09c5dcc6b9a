"""Refits of SGLang servers. `driver.py` runs in the trainer, and the rest in each scheduler.

It may use `refit`, `engines/refit` and the rest of `engines/sglang`, but `driver.py` imports nothing of SGLang.
"""
