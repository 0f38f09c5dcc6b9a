"""Run as a module, this adds the installed vLLM's settings to the known ones. Classify them in `fields.py` first."""

import dataclasses
import json
import typing

from vllm import envs
from vllm.config import VllmConfig

from modelexpress.engines.vllm.identity.fields import KNOWN_FILE

# The other configs say how requests are served, compiled and observed.
_ABOUT_WEIGHTS = "attention cache diffusion engram kernel load lora mamba model offload scheduler speculative"


def installed_settings():
    from vllm.config.multimodal import MultiModalConfig

    kinds = {"vllm_config": VllmConfig, "model_config.multimodal_config": MultiModalConfig}
    for field in dataclasses.fields(VllmConfig):
        options = [kind for kind in (field.type, *typing.get_args(field.type)) if dataclasses.is_dataclass(kind)]
        if options and field.name.removesuffix("_config") in _ABOUT_WEIGHTS.split():
            kinds[field.name] = options[0]
    names = {path: {field.name for field in dataclasses.fields(kind)} for path, kind in kinds.items()}
    return names | {"environment": set(envs.environment_variables)}


if __name__ == "__main__":
    known = json.loads(KNOWN_FILE.read_text())
    for path, names in installed_settings().items():
        known[path] = " ".join(sorted(names | set(known.get(path, "").split())))
    KNOWN_FILE.write_text(json.dumps(known, indent=0, sort_keys=True) + "\n")
