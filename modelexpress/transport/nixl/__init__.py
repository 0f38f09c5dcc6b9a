"""One-sided reads through NIXL, over RDMA or between the processes of a host.

It may use what `transport` may use, and is the only code that imports NIXL.
"""
