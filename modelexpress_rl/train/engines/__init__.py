"""Adapters for training engines, where NVIDIA's package has them."""
