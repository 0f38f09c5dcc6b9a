"""What a refit does alike in every engine. `session.py` has a rank's steps, and `driver.py` the trainer's.

It may use `refit` and the files beside it in `engines`, but no engine.
"""
