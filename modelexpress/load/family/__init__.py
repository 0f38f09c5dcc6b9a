"""Fills a rank from replicas of other layouts: whole parts where they match, and else slices of the checkpoint.

`steps.py` has the steps. It may use `parts`, `pull` and the rest of `load`.
"""
