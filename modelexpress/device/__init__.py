"""Copies and digests accelerator memory, by address. It knows nothing of models, pieces or peers."""
