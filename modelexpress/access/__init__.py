"""Decides who may call whom: tokens, TLS, and the rule that keeps a process with neither on its own host.

It may use only the settings.
"""
