"""Tests inside real RL frameworks, which `make test-rl` puts on the path."""
