"""Moves pieces from a source's memory into a target's."""
