"""The `modelexpress` command. `app.py` lists the subcommands, and each has a file.

It may use every other package, but imports it only when a subcommand runs.
"""
