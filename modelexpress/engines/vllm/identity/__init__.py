"""Derives the source identity from vLLM's config, and the layout's facts from its model.

It may use vLLM's config classes and `identity`.
"""
