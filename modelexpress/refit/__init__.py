"""Carries versions of weights from the ranks of a trainer to rollout ranks of another layout.

It may use `model`, `pull` and `serve`, but no engine.
"""
