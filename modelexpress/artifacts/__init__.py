"""Compile caches, from a replica that has warmed up to one that is about to compile."""
