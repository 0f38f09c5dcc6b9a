"""A rollout rank: it learns which slices its engine reads, and pulls only those.

It may use `refit.run` and `pull`.
"""
