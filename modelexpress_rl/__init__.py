"""Only the import path that vLLM has built in for its `modelexpress` weight-transfer back end."""
