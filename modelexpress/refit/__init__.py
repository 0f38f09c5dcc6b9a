"""Versions of weights, from a trainer's ranks to rollout ranks of another layout."""
