"""A trainer's rank: it copies each version to host memory, and serves the slices that readers order.

It may use `refit.run` and `serve`.
"""
