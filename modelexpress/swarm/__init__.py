"""Decides who pulls which piece from whom, and who reads storage.

It may use nothing but its arguments: it does no I/O, and callers pass in the time.
"""
