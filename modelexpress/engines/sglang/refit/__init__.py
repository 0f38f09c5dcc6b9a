"""Refits of SGLang servers. `driver.py` runs in the trainer, and the rest in each scheduler."""
