"""The directory in which workers find each other. It never carries weight bytes.

It may use `identity`, `swarm` and `access`, but not torch.
"""
