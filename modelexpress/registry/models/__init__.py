"""Downloads each model from the Hub once, and passes its files on. `service.py` has the calls of proto/model.proto.

It may use `identity` and `settings`. Only the child process in `download.py` talks to the Hub.
"""
