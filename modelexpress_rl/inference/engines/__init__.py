"""Adapters for inference engines, where NVIDIA's package has them."""
