"""Exits 0 if the model's config names any experts."""

import sys

from transformers import PretrainedConfig

config, _ = PretrainedConfig.get_config_dict(sys.argv[1])
sys.exit(not any(value for key, value in config.get("text_config", config).items() if key.endswith("_experts")))
