"""Gives vLLM a model's small files and its adapters from peers. It runs in the front end, before any worker.

It may use `files`, `identity` and the rest of `engines/vllm`.
"""
