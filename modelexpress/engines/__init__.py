"""Adapters. Nothing outside this package imports an engine."""
