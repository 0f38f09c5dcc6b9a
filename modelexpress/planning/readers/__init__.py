"""Reads each launcher's own flags or config.

It may use the files beside it in `planning`, but not the launcher itself.
"""
