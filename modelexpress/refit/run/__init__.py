"""Finds the ranks of a trainer, and decides whether they hold one whole version.

It may use the files beside it in `refit`, but neither the trainer nor the receiver.
"""
