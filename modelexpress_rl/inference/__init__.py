"""The rollout's side, where NVIDIA's package has it."""
