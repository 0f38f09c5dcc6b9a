"""Installs a trainer's versions in vLLM. `transfer.py` runs in its workers, and `driver.py` in the trainer.

It may use `refit`, and vLLM's reload code.
"""
