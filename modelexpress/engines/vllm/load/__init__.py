"""Builds a vLLM model for a pull, or has vLLM's own loader read it from storage.

It may use vLLM's loaders and `load`.
"""
