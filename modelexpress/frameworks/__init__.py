"""Adapts refits to RL frameworks. Users name these modules in their configs.

It may use `refit` and `engines`. A framework is imported only once it calls us.
"""
