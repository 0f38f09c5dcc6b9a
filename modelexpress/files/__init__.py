"""Carries what a start needs besides weights and caches: a model's small files, adapters and whole downloads.

It may use `caches`, whose archives it borrows, but no engine and no torch.
"""
