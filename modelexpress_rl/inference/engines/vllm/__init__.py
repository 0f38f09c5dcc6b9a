"""The path by which NVIDIA's users name vLLM's weight-transfer back end."""
