"""Building a vLLM model leaves marks outside it. A second build needs them gone."""

import copy
from typing import Any

from transformers import PretrainedConfig

from modelexpress.engines.vllm import private
from modelexpress.engines.vllm.identity.facts import SCOPE
from modelexpress.model.backup import Backup


class BuildMarks:
    def __init__(self, config: Any, model_config: Any) -> None:
        self._compilation = config.compilation_config
        self._layers = dict(self._compilation.static_forward_context)
        self._moe_layers = list(self._compilation.static_all_moe_layers)
        # Models edit their configs as they are built, and an edit made twice may not be the same edit.
        edited = _with_parts(model_config.hf_config)
        keep = {id(part): part for part in edited}
        self._attributes = [(part, copy.deepcopy(vars(part), dict(keep))) for part in edited]
        # The offloader counts what it has moved to the host, and would leave a second model on the GPU.
        for part in filter(None, [config.quant_config, private.GET_OFFLOADER.imported()()]):
            self._attributes.append((part, {name: _copy(value) for name, value in vars(part).items()}))
        # Rotary tables are cached for the process, so a draft may get its main model's. A failed pull must not spoil
        # those, and a rebuild must not get the ones that the pull has added.
        self._rotary_cache = private.ROTARY_CACHE.imported()
        self._rotary = dict(self._rotary_cache)
        self._backup = Backup.of_modules(self._rotary.values(), SCOPE) if self._rotary else None

    def keep(self) -> None:
        if self._backup:
            self._backup.close()
        self._backup = None

    def undo(self) -> None:
        if self._backup:
            self._backup.restore()
        for table, before in [
            (self._compilation.static_forward_context, self._layers),
            (self._rotary_cache, self._rotary),
            *((vars(part), before) for part, before in self._attributes),
        ]:
            table.clear()
            table.update(before)
        self._compilation.static_all_moe_layers[:] = self._moe_layers


def _with_parts(config: PretrainedConfig) -> list[PretrainedConfig]:
    parts = [value for value in vars(config).values() if isinstance(value, PretrainedConfig)]
    return [config, *(inner for part in parts for inner in _with_parts(part))]


def _copy(value: object) -> object:
    return copy.copy(value) if isinstance(value, list | dict | set) else value
